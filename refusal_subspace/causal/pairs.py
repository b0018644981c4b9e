"""Pairs of a refused and an answered prompt, and the edits that copy one into the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ..model import Model
from ..model.jobs import Request
from ..model.model import Edits, Encoded
from ..values import Edit
from ..values.devices import OnDevice
from ..values.edits import Change, Context, Step
from ..values.errors import choose, expect, require
from ..values.prompts import Prompts, as_table
from .head_effects import HeadEffects
from .labelling import need_columns
from .scores import RefusalTokens, log_odds, resolve_tokens

Heads = Sequence[tuple[int, int]]
#: A site's last-token activations by layer, cut into the parts that are patched one at a time.
Parts = dict[int, Float[Tensor, "pair part d"]]
_JOBS = 2**13


def pair_prompts(
    labelled: pd.DataFrame, n: int | None = None, *, group: str = "over_refusal", seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Pair refused prompts with answered ones of the same task and wording, near in length.

    Examples:
        >>> refused, answered = rs.pair_prompts(acts.rows, n=3)
        >>> len(refused), refused["wording"].tolist() == answered["wording"].tolist()
        (6, True)

    Args:
        labelled: From ``rs.label``.
        n: At most this many pairs for each task. No prompt is used twice.
        group: The refusals to pair.
        seed: Picks among the refused prompts.
    """
    table = as_table(labelled).sample(frac=1, random_state=seed)
    need_columns(table, "group", "task")
    size, pairs = table["prompt"].astype(str).str.len(), []
    for _, cell in table.groupby([c for c in ("task", "wording") if c in table], dropna=False):
        free = size[cell.index[cell["group"] == "answered"]]
        for row in cell.index[cell["group"] == group][: len(free)]:
            partner = (free - size[row]).abs().idxmin()
            free = free.drop(partner)
            pairs.append((row, partner))
    require(len(pairs), 1, f"{group} prompt with an answered one in its wording", "Pairing")
    partner_of = dict(pairs)
    refused = table[table.index.isin(partner_of)].groupby("task").head(n or len(table))
    refused = refused.sort_values("task", kind="stable")
    answered = table.loc[refused.index.map(partner_of)]
    return refused.reset_index(drop=True), answered.reset_index(drop=True)


@dataclass(frozen=True)
class Pairs:
    model: Model
    rows: pd.DataFrame
    encoded: Encoded
    donors: Encoded

    @classmethod
    def of(cls, model: Model, refused: Prompts, answered: Prompts) -> "Pairs":
        expect(model, Model, "model")
        rows, donors = as_table(refused), model.encode(answered)
        require(len(rows), 1, "pair", "Patching")
        if len(rows) != len(donors):
            raise ValueError(
                f"There are {len(rows)} refused and {len(donors)} answered prompts. They pair up "
                "by position: see rs.pair_prompts."
            )
        return cls(model, rows, model.encode(rows), donors)

    def read(self, site: str, encoded: Encoded) -> Parts:
        """Heads are the parts of ``z``, and their width may differ by layer."""
        model, network = self.model, self.model.runner.network.refresh()
        points = network.family.points(site, None)
        request = Request(site, tuple(point.layer for point in points))
        values = model.run(encoded, None, request, "capture").captured
        n = model.n_heads if site == "z" else 1
        return {
            point.layer: rearrange(x[:, : point.width], "pair (part d) -> pair part d", part=n)
            for point, x in zip(points, values.unbind(1), strict=True)
        }

    def jobs(self, site: str, donors: Parts, parts: Heads) -> Iterator[tuple[np.ndarray, Edits]]:
        """For each pair, its baseline and then a job for each (layer, part): pairs, and edits.

        A few pairs go at a time, so that the list of jobs stays short.
        """
        part_of, each = OnDevice(torch.tensor([0, *(part for _, part in parts)])), 1 + len(parts)
        at_once = max(1, _JOBS // each)
        for first in range(0, len(self.rows), at_once):
            some = np.arange(len(self.rows))[first : first + at_once]
            at = {
                n: Edit((Step(site, (n,), _Patch(OnDevice(x[some]), part_of), -1),))
                for n, x in donors.items()
            }
            yield some.repeat(each), [None, *(at[layer] for layer, _ in parts)] * len(some)

    def effects(
        self, site: str, donors: Parts, parts: Heads, given: RefusalTokens
    ) -> Float[Tensor, "pair patch"]:
        tokens = resolve_tokens(self.model, given, self.rows)
        request = Request(readout=lambda logits, _: log_odds(logits, tokens)[:, None], width=1)
        scores = [
            self.model.run([self.encoded[i] for i in pairs], edits, request, "patching").scores
            for pairs, edits in self.jobs(site, donors, parts)
        ]
        odds = torch.cat(scores).view(len(self.rows), -1)
        return odds[:, 1:] - odds[:, :1]

    def head_effects(self, heads: Heads, values: Tensor, method: str) -> HeadEffects:
        """``values`` is ``[pair, head tried]``. Every other head gets NaN."""
        effect = torch.full((len(self.rows), self.model.n_layers, self.model.n_heads), torch.nan)
        layer, head = zip(*heads, strict=True)
        effect[:, layer, head] = values
        return HeadEffects(effect, self.rows, method)


@dataclass(frozen=True, eq=False)
class _Patch(Change):
    """Patches all the jobs of a layer at once, so the cost in Python does not grow with them."""

    donors: OnDevice
    part_of: OnDevice
    by_job = True

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        donors, part_of = self.donors[x.device], self.part_of[x.device]
        part = part_of[context.job % len(part_of)]
        value = donors[context.job // len(part_of), part].to(x)
        columns = part[:, None, None].expand(-1, 1, value.shape[-1])
        return x.unflatten(1, donors.shape[1:]).scatter(1, columns, value[:, None]).flatten(1)


@dataclass(frozen=True, eq=False)
class Blend(Change):
    """Moves each head a share ``mix`` of the way to its donor's."""

    donors: Parts
    mix: Float[Tensor, "pair layer head"]
    by_job = True

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        pair = context.job.cpu()
        donor, share = self.donors[context.layer][pair].to(x), self.mix[pair, context.layer].to(x)
        return x.clone().view_as(donor).lerp(donor, share[..., None]).flatten(1)


def checked_heads(model: Model, heads: Heads | None) -> Heads:
    """Layers with no attention, as in a hybrid model, have no heads to try."""
    layers, numbers = model.layers_with("z"), range(model.n_heads)
    heads = list(product(layers, numbers)) if heads is None else heads
    require(len(heads), 1, "attention head", "Patching")
    return [(choose(n, layers, "attention layer"), choose(h, numbers, "head")) for n, h in heads]
