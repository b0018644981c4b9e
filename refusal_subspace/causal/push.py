"""What task steering adds, for one task.

Two vectors lead from over-refusals to answers that did the task:

* the **hold** vector contrasts within each wording, so it carries no wording. It is added at middle
  layers, at the last prompt token and throughout the reply;
* the **opening** vector is the plain difference in means, which is larger and settles the first
  token. It is added at late layers, at the last prompt token only, since it distorts what follows.

The subspace variant also moves that token to the answered mean within the span of each wording's
own contrast.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .. import geometry
from ..values import Activations, Subspace, TooFewPrompts
from ..values.edits import Step, Visit
from ..values.linear_edits import on_device
from .routing import FROM_LAST_TOKEN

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

    def steps(self, applies: Callable[[Visit], Bool[Tensor, " token"]] | None = None) -> list[Step]:
        """The push as steps, for the tokens that ``applies`` picks; the others stay as they are."""
        hold, opening, answered, basis = map(
            on_device, (self.hold, self.opening, self.answered, self.basis)
        )

        def held(x: Tensor, i: int) -> Tensor:
            return _TOTAL * self.strength / len(self.layers) * hold(x.device)[i]

        def opened(x: Tensor, i: int) -> Tensor:
            shift = _TOTAL * self.strength / len(self.opening_layers) * opening(x.device)[i]
            if self.subspace:
                span = basis(x.device)[i]
                shift = shift + min(self.strength, 1) * (answered(x.device)[i] - x) @ span.T @ span
            return shift

        def adding(shift: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor, Visit], Tensor]:
            def change(x: Tensor, visit: Visit) -> Tensor:
                moved = x + shift(x.float(), self.available.index(visit.layer))
                return moved if applies is None else torch.where(applies(visit)[:, None], moved, x)

            return change

        parts = ((self.layers, held, FROM_LAST_TOKEN), (self.opening_layers, opened, -1))
        return [
            Step("resid_pre", tuple(at), adding(f), where, pure=True)
            for at, f, where in parts
            if at
        ]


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
