"""What task steering adds, for one task.

Two vectors lead from over-refusals to answers that did the task:

* the **hold** vector contrasts within each wording, so it carries no wording. It is added at middle
  layers, at the last prompt token and throughout the reply;
* the **opening** vector is the plain difference in means, which is larger and settles the first
  token. It is added at late layers, at the last prompt token only, since it distorts what follows.

The subspace variant also moves that token to the answered mean within the span of each wording's
own contrast.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from .. import geometry
from ..values import Activations, Subspace, TooFewPrompts
from ..values.changes import Add, ProjectOut
from ..values.edits import FROM_LAST_TOKEN, Step

#: At strength 1, each vector is added this many times over, shared equally among its layers.
_TOTAL = 2.0


@dataclass(frozen=True, eq=False, repr=False)
class Push:
    """Vectors for each of the ``available`` layers, and the choice of how to use them."""

    available: Sequence[int]
    hold: Float[Tensor, "layer d_model"]
    opening: Float[Tensor, "layer d_model"]
    answered: Float[Tensor, "layer d_model"]
    basis: Float[Tensor, "layer rank d_model"]
    layers: Sequence[int] = ()
    opening_layers: Sequence[int] = ()
    strength: float = 1.0
    subspace: bool = False

    def steps(self) -> list[Step]:
        """The push as steps, with no gate."""
        steps, total, share = [], _TOTAL * self.strength, min(self.strength, 1)
        for layer in self.layers:
            hold = total / len(self.layers) * self.hold[self.available.index(layer)]
            steps.append(Step("resid_pre", (layer,), Add(hold), FROM_LAST_TOKEN, width=len(hold)))
        for layer in self.opening_layers:
            i = self.available.index(layer)
            shift, span = total / len(self.opening_layers) * self.opening[i], self.basis[i]
            if self.subspace:
                steps.append(Step("resid_pre", (layer,), ProjectOut(span, share), -1))
                shift = shift + share * self.answered[i] @ span.T @ span
            steps.append(Step("resid_pre", (layer,), Add(shift), -1, width=len(shift)))
        return steps


def fit_push(answered: Activations, refused: Activations) -> Push:
    """The vectors of one task, at every layer of the activations."""
    opening = hold = geometry.diff_in_means(answered, refused).raw
    contrasts = [opening]
    if "wording" in refused.rows:
        # If each wording is always refused or never, nothing can be held fixed.
        with suppress(TooFewPrompts):
            hold = geometry.diff_in_means(answered, refused, within="wording").raw
        for wording in refused.column("wording").unique():
            a, b = answered.where(wording=wording), refused.where(wording=wording)
            contrasts += [geometry.diff_in_means(a, b).raw] if min(len(a), len(b)) > 1 else []
    basis = torch.zeros(len(opening), len(contrasts), refused.d_model)
    for into, vectors in zip(basis, torch.stack(contrasts, dim=1), strict=True):
        if vectors.any():
            span = Subspace(vectors, layer=0).basis
            into[: len(span)] = span
    return Push(list(refused.layers), hold, opening, answered.values.float().mean(0), basis)
