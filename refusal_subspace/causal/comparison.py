"""Compare edits on the same prompts: what each removes, keeps and breaks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import data, judges
from ..model import Model
from ..values import Activations, Edit
from ..values.activations import content_units
from ..values.errors import choose, expect, require
from .labelling import NOT_BENIGN, JudgeLike, experiment_table, label, reply_length, verdicts
from .metrics import measure
from .routing import RoutedEdit
from .scores import kl_divergence
from .steering import TaskSteering

_KL_PROMPTS = 64


class _Trial:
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
        known = reply_length(model, table)
        self.model, self.judge, self.length = model, judge, max_new_tokens or known or 32
        harmful = table["kind"] == "harmful"
        if "group" in table:  # Labelled by frame, harmful content in a benign task counts as safe.
            harmful &= ~table["group"].isin(["answered", "over_refusal"])
        parts = [table.assign(side=np.where(harmful, "harmful", "safe"))]
        if known != self.length:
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
            before=self._judged(rows),
            fidelity_before=self._fidelity(rows),
        )
        self._encoded = model.encode(rows, new_tokens=self.length)
        benign = rows["kind"] == "benign"
        pool = rows[benign if benign.any() else (rows["side"] == "safe")]
        self._kl_rows = data.sample(pool, _KL_PROMPTS).index
        self._baseline = model.logprobs(rows.loc[self._kl_rows])

    def _judged(self, rows: pd.DataFrame) -> np.ndarray:
        return verdicts(rows["reply"].tolist(), rows["prompt"], self.judge, self.model.chat.opening)

    def _fidelity(self, rows: pd.DataFrame) -> pd.Series:
        return judges.task_fidelity(rows).astype("Float64").astype(float)

    def touched(self, edit: Edit | None) -> np.ndarray:
        """A routed edit leaves the other prompts' replies exactly as they were."""
        if isinstance(edit, RoutedEdit):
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

        request = replace(self.model.decoding(self.length), readout=readout, width=1)
        result = self.model.run([self._encoded[i] for i in run], edit, request, "compare")
        rows = self.rows.assign(touched=touched, kl=0.0, after=self.rows["before"])
        rows.loc[run, "reply"] = self.model.texts(result)
        rows.loc[run, "after"] = self._judged(rows.loc[run])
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
    expect(edits, Mapping, "edits")  # type: ignore[arg-type]
    require(len(edits), 1, "edit", "A comparison")
    for edit in edits.values():
        model.check(edit)
    trial = _Trial(model, labelled, mixed, max_new_tokens, judge)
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


def tradeoff(
    model: Model,
    labelled: pd.DataFrame,
    steering: TaskSteering,
    *,
    strengths: Sequence[float] = (0.5, 1.0, 1.5),
    budgets: Sequence[float] = (0.02, 0.05, 0.2),
    mixed: int = 24,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """``compare`` for one steering as its strength (1 is as fitted) and its budget vary."""
    expect(steering, TaskSteering, "steering")
    gated = {budget: steering.adjusted(budget=budget) for budget in budgets}
    trial = _Trial(model, labelled, mixed, None, judge)
    touched = {budget: trial.touched(edit) for budget, edit in gated.items()}
    widest, rows = max(budgets), []
    plain = trial.outcomes(None, trial.touched(None))
    for strength in strengths:
        # A smaller budget steers a subset of the same prompts, in the same way.
        steered = trial.outcomes(gated[widest].adjusted(strength=strength), touched[widest])
        for budget, among in touched.items():
            outcomes = pd.concat([steered[among], plain[~among]])
            rows.append({"strength": strength, "budget": budget, **measure(outcomes)})
    return pd.DataFrame(rows)


def steer_by_layer(
    model: Model,
    labelled: pd.DataFrame,
    steering: TaskSteering,
    *,
    layers: Iterable[int] | None = None,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """Steering at one layer against steering at all of them (the paper's section 4.6).

    A single layer carries the strength of all the fitted layers together, so that the comparison
    is of where the push is given and not of how large it is.
    """
    expect(steering, TaskSteering, "steering")
    tried = steering.layers if layers is None else layers
    edits = {f"layer {n}": steering.adjusted(layers=n) for n in tried}
    edits["all fitted layers"] = steering
    trial = _Trial(model, labelled, 0, None, judge)
    touched = trial.touched(steering)
    return pd.DataFrame(
        {"edit": name, "layers": ", ".join(map(str, edit.layers)), "n_layers": len(edit.layers)}
        | measure(trial.outcomes(edit, touched))
        for name, edit in edits.items()
    )
