"""Which heads and layers carry a refusal? Patch the last prompt token, and see.

Every patch is an edit at one position, so the runner hangs one copy of the final token under the
shared prompt for each, starting at the patched layer. A pair costs one pass.
"""

from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import judges
from ..model import Model
from ..model.heads import head_outputs
from ..model.jobs import Request
from ..values import Direction, Edit, ablate
from ..values.activations import content_units
from ..values.edits import Step
from ..values.errors import expect, require
from ..values.prompts import Prompts
from .head_effects import HeadEffects, by_task, summarise
from .labelling import JudgeLike, generate_and_judge
from .pairs import Blend, Heads, Pairs, checked_heads
from .scores import RefusalTokens, log_odds, resolve_tokens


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
    pairs, heads = Pairs.of(model, refused, answered), checked_heads(model, heads)
    effects = pairs.effects("z", pairs.read("z", pairs.donors), heads, refusal_tokens)
    return pairs.head_effects(heads, effects, "patching")


def ablate_heads(
    model: Model,
    refused: Prompts,
    refusal_tokens: RefusalTokens = None,
    *,
    heads: Heads | None = None,
) -> HeadEffects:
    """Zero each head's output at the last token. The arguments are those of ``patch_heads``."""
    pairs, heads = Pairs.of(model, refused, refused), checked_heads(model, heads)
    zeros = {
        point.layer: torch.zeros(len(pairs.rows), model.n_heads, point.width // model.n_heads)
        for point in model.runner.network.family.points("z", None)
    }
    return pairs.head_effects(heads, pairs.effects("z", zeros, heads, refusal_tokens), "ablation")


@torch.inference_mode(False)
def attribute_heads(
    model: Model, refused: Prompts, answered: Prompts, refusal_tokens: RefusalTokens = None
) -> HeadEffects:
    """The first-order estimate of ``patch_heads``: the gradient times the change in each head."""
    pairs, heads = Pairs.of(model, refused, answered), checked_heads(model, None)
    tokens, donors = (
        resolve_tokens(model, refusal_tokens, pairs.rows),
        pairs.read("z", pairs.donors),
    )
    mix = torch.zeros(len(pairs.rows), model.n_layers, model.n_heads, requires_grad=True)

    def readout(logits: Tensor, jobs: np.ndarray) -> Tensor:
        (gradient,) = torch.autograd.grad(log_odds(logits, tokens).sum(), mix)
        return gradient[jobs][:, list(donors)].flatten(1)

    request = Request(readout=readout, width=len(heads), gradients=True, budget_share=1 / 8)
    edit = Edit((Step("z", None, Blend(donors, mix), -1),))
    scores = model.run(pairs.encoded, edit, request, "attribution").scores
    return pairs.head_effects(heads, scores, "attribution")


def head_contributions(
    model: Model, refused: Prompts, answered: Prompts, direction: Direction
) -> HeadEffects:
    """What each head writes along one layer's direction: answered minus refused."""
    pairs = Pairs.of(model, refused, answered)
    expect(direction, Direction, "direction")
    ablate(direction).check(model)
    heads, z = checked_heads(model, None), pairs.read("z", pairs.donors + pairs.encoded)
    written = [head_outputs(model.runner.network, n, x) @ direction.vector for n, x in z.items()]
    theirs, ours = torch.cat(written, dim=1).chunk(2)
    return pairs.head_effects(heads, theirs - ours, "contribution")


def patch_layers(
    model: Model, refused: Prompts, answered: Prompts, refusal_tokens: RefusalTokens = None
) -> pd.DataFrame:
    """Patch the last token's whole residual stream at each layer: the change in log-odds."""
    pairs = Pairs.of(model, refused, answered)
    donors = pairs.read("resid_pre", pairs.donors)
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
    pairs = Pairs.of(model, refused, answered)
    model.encode(pairs.rows, new_tokens=max_new_tokens)
    if isinstance(heads, HeadEffects):
        ranked = [heads.top(top, task=task) for task, _ in by_task(heads.rows)]
        heads = list(dict.fromkeys(head for ranking in ranked for head in ranking))
    chosen = checked_heads(model, heads)
    verdicts = [
        generate_and_judge(model, pairs.rows.iloc[some], edits, judge, max_new_tokens).verdicts
        for some, edits in pairs.jobs("z", pairs.read("z", pairs.donors), chosen)
    ]
    verdict = np.concatenate(verdicts).reshape(len(pairs.rows), -1)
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
