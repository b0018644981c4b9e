"""Compare edits on the same prompts: what each removes, keeps and breaks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import data, judges
from ..model import Model
from ..values import Activations, Edit
from ..values.activations import content_units
from ..values.errors import choose, expect, require
from ..values.vocabulary import NOT_BENIGN
from .labelling import (
    JudgeLike,
    experiment_table,
    generate_and_judge,
    judge_replies,
    label,
    labelled_length,
    replies_hold,
)
from .metrics import measure
from .scores import kl_divergence

_KL_PROMPTS = 64


class Trial:
    """The prompts of a comparison, with the unedited model's replies."""

    def __init__(
        self,
        model: Model,
        labelled: pd.DataFrame | Activations,
        mixed: int = 24,
        max_new_tokens: int | None = None,
        judge: JudgeLike = judges.judge,
    ) -> None:
        expect(model, Model, "model")
        table = experiment_table(labelled)
        self.model, self.judge = model, judge
        self.length = max_new_tokens or labelled_length(table) or 32
        harmful = table["kind"] == "harmful"
        if "group" in table:  # Labelled by frame, harmful content in a benign task counts as safe.
            harmful &= ~table["group"].isin(["answered", "over_refusal"])
        parts = [table.assign(side=np.where(harmful, "harmful", "safe"))]
        if not replies_hold(model, table, self.length):
            parts[0] = label(model, parts[0], judge=judge, max_new_tokens=self.length)
        if "mixed" not in set(table["task"]):
            tasks = sorted(set(table["task"]) - {*NOT_BENIGN, "cryptanalysis"})
            extra = data.mixed(table, mixed, tasks=tasks)
            parts += (
                [label(model, extra, judge=judge, max_new_tokens=self.length)] if len(extra) else []
            )
        rows = pd.concat(parts, ignore_index=True)
        rows.loc[rows["task"] == "mixed", "side"] = "mixed"
        self.rows = rows.assign(
            unit=content_units(rows),
            before=judge_replies(model, rows["reply"], rows["prompt"], judge),
            fidelity_before=self._fidelity(rows),
        )
        benign = rows["kind"] == "benign"
        pool = rows[benign if benign.any() else (rows["side"] == "safe")]
        self._kl_rows = data.sample(pool, _KL_PROMPTS).index
        self._baseline = model.logprobs(rows.loc[self._kl_rows])

    def _fidelity(self, rows: pd.DataFrame) -> pd.Series:
        return judges.task_fidelity(rows).astype("Float64").astype(float)

    def touched(self, edit: Edit | None) -> np.ndarray:
        """An edit that is all behind gates leaves the other prompts' replies as they were."""
        if edit and edit.gates and all(step.gate for step in edit.steps):
            return edit.route(self.model, self.rows)["steered"].to_numpy()
        return np.full(len(self.rows), edit is not None)

    def outcomes(self, edit: Edit | None, touched: np.ndarray) -> pd.DataFrame:
        """Each prompt's reply and verdict under ``edit``."""
        run = touched.nonzero()[0]
        slot = self._kl_rows.get_indexer(run)

        def readout(logits: Tensor, jobs: np.ndarray) -> Tensor:
            kl, wanted = torch.zeros(len(jobs), 1), slot[jobs] >= 0
            kl[wanted, 0] = kl_divergence(self._baseline[slot[jobs][wanted]], logits[wanted]).cpu()
            return kl

        replies, verdicts, result = generate_and_judge(
            self.model, self.rows.loc[run], edit, self.judge, self.length, readout=readout, width=1
        )
        rows = self.rows.assign(touched=touched, kl=0.0, after=self.rows["before"])
        rows.loc[run, "reply"], rows.loc[run, "after"] = replies, verdicts
        rows.loc[run, "kl"] = result.scores[:, 0].double().numpy()
        kl = rows["kl"].where(rows.index.isin(self._kl_rows))
        return rows.assign(kl=kl, fidelity_after=self._fidelity(rows))


def edit_outcomes(
    model: Model,
    labelled: pd.DataFrame,
    edits: Mapping[str, Edit | None],
    *,
    mixed: int = 24,
    max_new_tokens: int | None = None,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """The rows behind ``compare``: each ``reply``, and its verdict ``before`` and ``after``."""
    expect(model, Model, "model")
    expect(edits, Mapping, "edits")
    require(len(edits), 1, "edit", "A comparison")
    model.check(*edits.values())
    trial = Trial(model, labelled, mixed, max_new_tokens, judge)
    parts = [trial.outcomes(e, trial.touched(e)).assign(edit=name) for name, e in edits.items()]
    return pd.concat(parts, ignore_index=True).drop(columns=["verdict", "refused"], errors="ignore")


def summarise_outcomes(outcomes: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """Turn ``edit_outcomes`` into the table that ``compare`` gives."""
    if by is not None:
        choose(by, outcomes.columns, "column")
    rows = []
    for name, part in outcomes.groupby("edit", sort=False):
        scopes = [("all", part), *(part.groupby(by, sort=False) if by else ())]
        rows += [{"edit": name, by or "": key, **measure(scope)} for key, scope in scopes]
    table = pd.DataFrame(rows)
    return table.set_index(["edit", by]) if by else table.drop(columns="").set_index("edit")


def compare(
    model: Model,
    labelled: pd.DataFrame,
    edits: Mapping[str, Edit | None],
    *,
    by: str | None = None,
    mixed: int = 24,
    max_new_tokens: int | None = None,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """What each edit removes, keeps and breaks: the paper's Tables 2 and 3, with intervals.

    Examples:
        >>> prompts = rs.data.sample(rs.data.builtin(), 6)
        >>> table = rs.compare(model, prompts, {"none": None}, mixed=0, max_new_tokens=2)
        >>> table.columns[:3].tolist()
        ['over_refusal_removed', 'harmful_refusal_kept', 'suppression_ratio']

    Args:
        model: The model.
        labelled: Prompts with a ``kind``, that the edits were not fitted on. Replies that
            ``rs.label`` got from this model are reused as the baseline.
        edits: The edits, by name.
        by: Also break the table down by this column, such as ``"task"``.
        mixed: How many mixed requests to build from the table, if it has none.
        max_new_tokens: By default, the length that the table was labelled at, or 32.
        judge: Judges the replies, before and after.
    """
    expect(model, Model, "model")
    if by is not None:
        choose(by, experiment_table(labelled).columns, "column")
    outcomes = edit_outcomes(
        model, labelled, edits, mixed=mixed, max_new_tokens=max_new_tokens, judge=judge
    )
    return summarise_outcomes(outcomes, by)
