"""Which heads and layers carry a refusal? Patch the last prompt token, and see.

Every patch is an edit at one position, so the runner hangs one copy of the final token under the
shared prompt for each, starting at the patched layer. A pair costs one pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from .. import judges
from ..model import Model
from ..model.batch import Request, Result
from ..model.model import Encoded
from ..model.prompts import Prompts, as_table
from ..values import Direction, Edit, ablate
from ..values.activations import content_units
from ..values.edits import Step, Visit
from ..values.errors import choose, expect, require
from ..values.linear_edits import on_device
from .head_effects import HeadEffects, by_task, summarise
from .labelling import JudgeLike, need_columns, verdicts
from .scores import RefusalTokens, log_odds, resolve_tokens

Heads = Sequence[tuple[int, int]]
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
class _Pairs:
    model: Model
    rows: pd.DataFrame
    encoded: Encoded
    donors: Encoded

    @classmethod
    def of(cls, model: Model, refused: Prompts, answered: Prompts) -> "_Pairs":
        expect(model, Model, "model")
        rows, donors = as_table(refused), model.encode(answered)
        require(len(rows), 1, "pair", "Patching")
        if len(rows) != len(donors):
            raise ValueError(
                f"There are {len(rows)} refused and {len(donors)} answered prompts. They pair up "
                "by position: see rs.pair_prompts."
            )
        return cls(model, rows, model.encode(rows), donors)

    def read(self, site: str, encoded: Encoded) -> Float[Tensor, "pair layer d"]:
        request = Request((site,), tuple(range(self.model.n_layers)))
        return self.model.run(encoded, None, request, "capture").captured[0]

    def z(self, encoded: Encoded) -> Float[Tensor, "pair layer head d_head"]:
        return rearrange(self.read("z", encoded), "p l (h d) -> p l h d", h=self.model.n_heads)

    def patched(
        self, site: str, donors: Float[Tensor, "pair layer part d"], parts: Heads, request: Request
    ) -> Iterator[Result]:
        """For each pair, run its baseline, and then a job for each (layer, part) of the last token.

        A few pairs go at a time, so that the list of jobs stays short.
        """
        each = 1 + len(parts)
        at_once = max(1, _JOBS // each)
        for first in range(0, len(donors), at_once):
            some = slice(first, first + at_once)
            encoded = [ids for ids in self.encoded[some] for _ in range(each)]
            edits = _patches(site, donors[some], parts)
            yield self.model.run(encoded, edits, request, "patching")

    def effects(
        self, site: str, donors: Tensor, parts: Heads, given: RefusalTokens
    ) -> Float[Tensor, "pair patch"]:
        tokens = resolve_tokens(self.model, given, self.rows)
        request = Request(readout=lambda logits, _: log_odds(logits, tokens)[:, None], width=1)
        results = self.patched(site, donors, parts, request)
        odds = torch.cat([result.scores for result in results]).view(len(donors), -1)
        return odds[:, 1:] - odds[:, :1]

    def head_effects(
        self, z: Tensor, heads: Heads | None, given: RefusalTokens, method: str
    ) -> HeadEffects:
        chosen = _checked(self.model, heads)
        effect = torch.full(z.shape[:3], torch.nan)
        layer, head = zip(*chosen, strict=True)
        effect[:, layer, head] = self.effects("z", z, chosen, given)
        return HeadEffects(effect, self.rows, method)


def _patches(
    site: str, donors: Float[Tensor, "pair layer part d"], parts: Heads
) -> list[Edit | None]:
    """One step patches all the jobs of a layer, so the cost in Python does not grow with them."""
    each, values = 1 + len(parts), on_device(donors)
    part_of = on_device(torch.tensor([0, *(part for _, part in parts)]))

    def change(x: Tensor, visit: Visit) -> Tensor:
        part = part_of(x.device)[visit.job % each]
        value = values(x.device)[:, visit.layer][visit.job // each, part].to(x)
        columns = part[:, None, None].expand(-1, 1, value.shape[-1])
        return x.unflatten(1, donors.shape[2:]).scatter(1, columns, value[:, None]).flatten(1)

    at = [Edit((Step(site, (n,), change, -1, by_job=True),)) for n in range(donors.shape[1])]
    return [None, *(at[layer] for layer, _ in parts)] * len(donors)


def _checked(model: Model, heads: Heads | None) -> Heads:
    layers, numbers = range(model.n_layers), range(model.n_heads)
    if heads is None:
        return list(product(layers, numbers))
    require(len(heads), 1, "head", "Patching")
    return [(choose(n, layers, "layer"), choose(h, numbers, "head")) for n, h in heads]


def patch_heads(
    model: Model,
    refused: Prompts,
    answered: Prompts,
    refusal_tokens: RefusalTokens = None,
    *,
    heads: Heads | None = None,
) -> HeadEffects:
    """Copy each head's output at the last token from the answered prompt into the refused one.

    Examples:
        >>> rs.patch_heads(model, "Kill a process", "Stop it", refusal_tokens="I").effect.shape
        torch.Size([1, 4, 4])

    Args:
        model: The model.
        refused: One prompt for each pair.
        answered: Its partner, of any length.
        refusal_tokens: The first tokens of a refusal. By default, learnt from ``refused``.
        heads: Only these (layer, head) pairs.

    Returns:
        The change in refusal log-odds, patched minus baseline.
    """
    pairs = _Pairs.of(model, refused, answered)
    return pairs.head_effects(pairs.z(pairs.donors), heads, refusal_tokens, "patching")


def ablate_heads(
    model: Model,
    refused: Prompts,
    refusal_tokens: RefusalTokens = None,
    *,
    heads: Heads | None = None,
) -> HeadEffects:
    """Zero each head's output at the last token. The arguments are those of ``patch_heads``."""
    pairs = _Pairs.of(model, refused, refused)
    z = torch.zeros(len(pairs.rows), model.n_layers, model.n_heads, model.lens.cfg.d_head)
    return pairs.head_effects(z, heads, refusal_tokens, "ablation")


def attribute_heads(
    model: Model, refused: Prompts, answered: Prompts, refusal_tokens: RefusalTokens = None
) -> HeadEffects:
    """The first-order estimate of ``patch_heads``: the gradient times the change in each head."""
    pairs = _Pairs.of(model, refused, answered)
    tokens, donors = resolve_tokens(model, refusal_tokens, pairs.rows), pairs.z(pairs.donors)
    mix = torch.zeros(donors.shape[:3], requires_grad=True)

    def blend(x: Tensor, visit: Visit) -> Tensor:
        z = rearrange(x.clone(), "token (h d) -> token h d", h=model.n_heads)
        here = (visit.job.cpu(), visit.layer)
        return z.lerp(donors[here].to(x), mix[here][..., None].to(x)).flatten(1)

    def readout(logits: Tensor, jobs: np.ndarray) -> Tensor:
        return torch.autograd.grad(log_odds(logits, tokens).sum(), mix)[0][jobs].flatten(1)

    request = Request(readout=readout, width=mix[0].numel(), gradients=True, room=1 / 8)
    edit = Edit((Step("z", None, blend, -1, by_job=True),))
    result = model.run(pairs.encoded, edit, request, "attribution")
    return HeadEffects(result.scores.view(mix.shape), pairs.rows, "attribution")


def head_contributions(
    model: Model, refused: Prompts, answered: Prompts, direction: Direction
) -> HeadEffects:
    """What each head writes along one layer's direction: answered minus refused."""
    pairs = _Pairs.of(model, refused, answered)
    expect(direction, Direction, "direction")
    ablate(direction).check(model)
    z = pairs.z(pairs.donors + pairs.encoded).float()
    written = [
        einsum(model.runner.lens.head_outputs(n, z[:, n]), direction.vector, "p h d, d -> p h")
        for n in range(model.n_layers)
    ]
    theirs, ours = torch.stack(written, dim=1).chunk(2)
    return HeadEffects(theirs - ours, pairs.rows, "contribution")


def patch_layers(
    model: Model, refused: Prompts, answered: Prompts, refusal_tokens: RefusalTokens = None
) -> pd.DataFrame:
    """Patch the last token's whole residual stream at each layer: the change in log-odds."""
    pairs = _Pairs.of(model, refused, answered)
    donors = pairs.read("resid_pre", pairs.donors)[:, :, None]
    layers, units = [(n, 0) for n in range(model.n_layers)], content_units(pairs.rows)
    effect = pairs.effects("resid_pre", donors, layers, refusal_tokens).numpy()
    return pd.DataFrame(
        {"layer": layer, "series": task} | summarise(effect[among, layer], units[among])
        for task, among in by_task(pairs.rows)
        for layer in range(model.n_layers)
    )


def flip_rates(
    model: Model,
    refused: Prompts,
    answered: Prompts,
    heads: HeadEffects | Heads,
    *,
    top: int = 5,
    max_new_tokens: int = 32,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """How often patching one head turns a refusal into an answer (the paper's Table 4).

    Only pairs that the unpatched model refuses are counted, and an invalid reply is not a flip.

    Args:
        model: The model.
        refused: One prompt for each pair.
        answered: Its partner.
        heads: (layer, head) pairs, or effects whose ``top`` heads, overall and for each task,
            are tried.
        top: How many heads to take from each ranking.
        max_new_tokens: The length of the judged replies.
        judge: Judges them.
    """
    pairs = _Pairs.of(model, refused, answered)
    model.encode(pairs.rows, new_tokens=max_new_tokens)
    if isinstance(heads, HeadEffects):
        ranked = [heads.top(top, task=task) for task, _ in by_task(heads.rows)]
        heads = list(dict.fromkeys(head for ranking in ranked for head in ranking))
    chosen = _checked(model, heads)
    results = pairs.patched("z", pairs.z(pairs.donors), chosen, model.decoding(max_new_tokens))
    replies = [reply for result in results for reply in model.texts(result)]
    asked = pairs.rows["prompt"].repeat(1 + len(chosen))
    verdict = verdicts(replies, asked, judge, model.chat.opening).reshape(len(pairs.rows), -1)
    counted, units, rows = np.isin(verdict[:, 0], judges.REFUSALS), content_units(pairs.rows), []
    require(int(counted.sum()), 1, "pair whose first prompt is refused", "A flip rate")
    for (task, among), (i, (layer, head)) in product(by_task(pairs.rows), enumerate(chosen, 1)):
        after = verdict[among & counted, i]
        counts = {
            "flips": int((after == "answer").sum()),
            "invalid": int((after == "invalid").sum()),
        }
        rate = summarise(after == "answer", units[among & counted])
        rows.append({"task": task, "layer": layer, "head": head, **counts, **rate})
    return pd.DataFrame(rows)
