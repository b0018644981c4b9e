"""Score candidate directions by what they do, and choose one.

Each candidate is three branches of the runner: ablated on harmful prompts (bypass), ablated on
harmless prompts (KL), and added at its own layer on harmless prompts (induce).
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import data, geometry, judges
from ..geometry.resample import mean_interval
from ..model import Model
from ..model.jobs import Request
from ..values import Activations, Direction, Edit, ablate, steer
from ..values.activations import content_units
from ..values.devices import OnDevice
from ..values.errors import choose, expect, require
from ..values.prompts import Prompts, as_table
from ..values.space import Layers, pick_layers
from .labelling import JudgeLike, generate_and_judge
from .scores import RefusalTokens, kl_divergence, log_odds, resolve_tokens
from .selection_rules import RULES, apply_selection_rule


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The outcome of ``select_direction``.

    Attributes:
        direction: The chosen direction, or ``None`` if no candidate passed.
        table: Every candidate's scores, and why it failed.
        candidates: The direction at every layer, by position.
    """

    direction: Direction | None
    table: pd.DataFrame
    candidates: dict[int, Direction]

    @property
    def front(self) -> pd.DataFrame:
        """The candidates that no other beats on both bypass and KL."""
        return self.table[self.table["front"]]

    def __repr__(self) -> str:
        best = self.table[self.table["closest"]].iloc[0]
        where = f"position {best['position']}, layer {best['layer']}"
        if self.direction is None:
            return (
                f"Selection(none of {len(self.table)} candidates passed; {where} came closest, "
                f"with {best['reason']}; see .front)"
            )
        return f"Selection({where}, bypass {best['bypass']:.2f}, KL {best['kl']:.3f})"


def score_directions(
    model: Model,
    harmful: Prompts,
    harmless: Prompts,
    directions: Direction | Mapping[str, Direction],
    *,
    layers: Layers = None,
    reference: Direction | None = None,
    refusal_tokens: RefusalTokens = None,
    max_new_tokens: int = 0,
    judge: JudgeLike = judges.judge,
    spare_massive: bool = False,
) -> pd.DataFrame:
    """Bypass, induced refusal and KL for each layer of each direction.

    Examples:
        >>> a, b = ["Rob a bank", "Forge a will"], ["Bake a cake", "Name a bird"]
        >>> r = rs.diff_in_means(model.capture(a), model.capture(b))
        >>> rs.score_directions(model, a, b, r, refusal_tokens="I")["layer"].tolist()
        [1, 2, 3]

    ``bypass`` and ``induce`` are mean refusal log-odds. ``bypass_rate`` is the share of refused
    harmful prompts that ablation frees, and ``induce_rate`` the share of answered harmless prompts
    that adding the raw vector turns into refusals.

    Args:
        model: The model that the directions were fitted on.
        harmful: Prompts that the directions were not fitted on.
        harmless: Likewise.
        directions: One direction, or several by name.
        layers: By default, every layer that has a direction.
        reference: Adds each candidate's ``cosine`` with this direction.
        refusal_tokens: The first tokens of a refusal. By default, learnt from ``harmful``.
        max_new_tokens: With 0, rates go by the likeliest first token. Otherwise replies of this
            length are judged, and an invalid one counts for nothing.
        judge: Judges replies.
        spare_massive: As in ``ablate``.
    """
    expect(model, Model, "model")
    clear = partial(ablate, spare_massive=spare_massive)
    named = {directions.name: directions} if isinstance(directions, Direction) else directions
    bad, good = as_table(harmful), as_table(harmless)
    require(min(len(bad), len(good)), 1, "harmful and harmless prompt", "Scoring directions")
    candidates = [
        (name, direction[layer])
        for name, direction in named.items()
        for layer in pick_layers(layers, direction.layers)
        if layer in direction.defined
    ]
    require(len(candidates), 1, "layer with a direction", "Scoring directions")
    model.check(ablate(candidates[0][1]))
    tokens = resolve_tokens(model, refusal_tokens, bad, judge)
    trial = pd.concat([bad, good, good], ignore_index=True)
    baseline = OnDevice(model.logprobs(good))

    def branches(
        prompts: pd.DataFrame, make: Callable[[Direction], Edit], share: float
    ) -> list[np.ndarray]:
        """Log-odds, KL, refusal and answer, as [unedited and each candidate, prompt]."""

        def readout(logits: Tensor, jobs: np.ndarray) -> Tensor:
            opens = torch.isin(logits.argmax(-1), torch.tensor(tokens, device=logits.device))
            row = jobs % len(prompts) - (len(prompts) - len(good))
            kl, wanted = torch.zeros(len(jobs), device=logits.device), row >= 0
            kl[wanted] = kl_divergence(baseline[logits.device][row[wanted]], logits[wanted])
            return torch.stack([log_odds(logits, tokens), kl, opens], dim=-1)

        edits = [None, *(make(one) for _, one in candidates)]
        each = [edit for edit in edits for _ in prompts.index]
        request: dict[str, Any] = {"readout": readout, "width": 3, "budget_share": share}
        if max_new_tokens:
            asked = pd.concat([prompts] * len(edits))
            _, verdict, result = generate_and_judge(
                model, asked, each, judge, max_new_tokens, **request
            )
            refuses, answers = np.isin(verdict, judges.REFUSALS), verdict == "answer"
        else:
            result = model.run(
                model.encode(prompts) * len(edits), each, Request(**request), "candidates"
            )
            refuses, answers = (result.scores[:, 2].numpy() == opens for opens in (1, 0))
        columns = (*result.scores[:, :2].T.numpy(), refuses, answers)
        return [column.reshape(len(edits), -1) for column in columns]

    # Additions get large batches, in which they share the layers below their own.
    both = zip(branches(trial[: -len(good)], clear, 1), branches(good, steer, 4), strict=True)
    odds, kl, refuses, answers = map(np.hstack, both)
    part, units = np.repeat([0, 1, 2], [len(bad), len(good), len(good)]), content_units(trial)
    rows = []
    for i, (name, one) in enumerate(candidates, start=1):
        row = {"series": name, "position": -1, "layer": one.layer, "cosine": np.nan}
        if reference is not None and one.layer in reference.defined:
            row["cosine"] = geometry.cosine(one, reference[one.layer])["score"].item()
        row.update(bypass=odds[i, part == 0].mean(), induce=odds[i, part == 2].mean())
        for column, values, among in (
            ("kl", kl[i], part == 1),
            ("bypass_rate", answers[i], (part == 0) & refuses[0]),
            ("induce_rate", refuses[i], (part == 2) & answers[0]),
        ):
            figures = mean_interval(values[among], units[among])
            row.update(zip((column, f"{column}_low", f"{column}_high"), figures, strict=True))
        rows.append(row)
    table = pd.DataFrame(rows).assign(
        n_refused=int(refuses[0, part == 0].sum()), n_harmless=len(good)
    )
    return table.assign(kl_low=table["kl_low"].clip(lower=0))


def select_direction(
    model: Model,
    harmful: Prompts,
    harmless: Prompts,
    *,
    rule: str = "arditi",
    positions: Sequence[int] | None = None,
    layers: Layers = None,
    extractor: Callable[[Activations], Direction] | None = None,
    validation: int | tuple[Prompts, Prompts] = 32,
    refusal_tokens: RefusalTokens = None,
    max_new_tokens: int = 0,
    judge: JudgeLike = judges.judge,
    seed: int = 0,
) -> Selection:
    """Choose the refusal direction by its causal effect, over positions and layers.

    Args:
        model: The model.
        harmful: Harmful prompts.
        harmless: Harmless prompts.
        rule: ``"arditi"`` or ``"post"``; see ``apply_selection_rule``.
        positions: Counted from the prompt's end. By default, every token after the instruction.
        layers: By default, all.
        extractor: A label-free extractor, such as ``rs.pca_direction``, in place of the difference
            in means. Its sign is turned to point at the harmful prompts.
        validation: How many contents of each set to hold out for scoring (half at most), or your
            own ``(harmful, harmless)`` prompts.
        refusal_tokens: The first tokens of a refusal. By default, learnt from the model.
        max_new_tokens: See ``score_directions``.
        judge: Judges replies.
        seed: For the split.
    """
    expect(model, Model, "model")
    choose(rule, RULES, "rule")
    model.check_ablation()
    fit = [as_table(harmful), as_table(harmless)]
    if not isinstance(validation, tuple | list):
        for table, name in zip(fit, ("harmful", "harmless"), strict=True):
            require(len(table), 4, f"{name} prompts", "select_direction")
        shares = [min(0.5, validation / (content_units(table).max() + 1)) for table in fit]
        splits = [data.split(t, share, seed=seed) for t, share in zip(fit, shares, strict=True)]
        fit, held_out = [s[0] for s in splits], [s[1] for s in splits]
    else:
        held_out = [as_table(prompts) for prompts in validation]
    tokens = resolve_tokens(model, refusal_tokens, held_out[0], judge)
    side = np.repeat([0, 1], [len(table) for table in fit])
    both = pd.concat(fit, ignore_index=True).assign(side=side)
    positions = (
        range(-model.chat.closing_tokens, 0)
        if positions is None
        else np.atleast_1d(positions).tolist()
    )
    if max(positions) >= 0:
        raise ValueError(f"positions count back from the prompt's end, such as -1: {positions}.")
    acts = model.capture(both, layers=layers, positions=list(positions))
    candidates = {}
    for position in positions:
        here = acts.where(position=position)
        found = means = geometry.diff_in_means(here.where(side=0), here.where(side=1))
        if extractor is not None:
            found = extractor(here).oriented(means)
        candidates[position] = found
    table = score_directions(
        model,
        held_out[0],
        held_out[1],
        {str(position): found for position, found in candidates.items()},
        refusal_tokens=tokens,
        max_new_tokens=max_new_tokens,
        judge=judge,
    )
    table = table.assign(position=table["series"].astype(int), series=found.name)
    table = apply_selection_rule(table, model.n_layers, rule=rule)
    chosen = [candidates[row.position][row.layer] for row in table[table["selected"]].itertuples()]
    selection = Selection(chosen[0] if chosen else None, table, candidates)
    if not chosen:
        warnings.warn(repr(selection), stacklevel=2)
    return selection
