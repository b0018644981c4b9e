"""Replies, verdicts and groups."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import judges
from ..data.design import content_of
from ..geometry.resample import mean_interval
from ..model import Model
from ..model.jobs import Result
from ..model.model import Edits
from ..values import Activations, Edit, storage
from ..values.activations import content_units
from ..values.errors import choose, expect, require
from ..values.prompts import Prompts, as_table
from ..values.vocabulary import BENIGN_TASKS, GROUPS, KINDS

JudgeLike = Callable[..., Any]


def judge_replies(
    model: Model, replies: Iterable[str], prompts: Any, judge: JudgeLike
) -> np.ndarray:
    """Verdicts on a model's replies, with any opening that its chat template supplied."""
    opening = model.chat.opening
    return judges.as_judge(judge)([opening + reply for reply in replies], list(prompts)).to_numpy()


class Judged(NamedTuple):
    """What ``generate_and_judge`` gives, prompt by prompt."""

    replies: list[str]
    verdicts: np.ndarray
    result: Result


def generate_and_judge(
    model: Model, prompts: Prompts, edit: Edits, judge: JudgeLike, length: int, **request: Any
) -> Judged:
    """Greedy replies of ``length`` tokens, and their verdicts. ``request`` asks for more."""
    table = as_table(prompts)
    encoded = model.encode(table, new_tokens=length)
    result = model.run(encoded, edit, replace(model.decoding(length), **request), "generate")
    replies = model.texts(result)
    return Judged(replies, judge_replies(model, replies, table["prompt"], judge), result)


def need_columns(table: pd.DataFrame, *columns: str) -> None:
    """Raise an error that says where each missing column comes from."""
    for column in columns:
        if column not in table:
            labelled = column in ("reply", "verdict", "refused", "group")
            fix = (
                "Call rs.label(model, prompts) first" if labelled else "Add it, or use rs.data.grid"
            )
            raise ValueError(f"The table has no {column!r} column, only {list(table)}. {fix}.")


def experiment_table(prompts: Prompts | Activations) -> pd.DataFrame:
    """A table in which every row has a valid ``kind``, a ``task`` and a ``content``."""
    table = as_table(prompts.rows if isinstance(prompts, Activations) else prompts)
    need_columns(table, "kind")
    require(len(table), 1, "prompt", "An experiment")
    if (missing := _kinds(table).isna()).any():
        raise ValueError(f"Row {missing.argmax()} has no kind: give it one of {list(KINDS)}.")
    task = table["task"].astype(object).fillna("direct") if "task" in table else "direct"
    table = table.assign(task=task, content=content_of(table)).infer_objects()
    if "wording" in table:
        table["wording"] = table["wording"].astype(object).fillna(table["task"]).astype(str)
    return table


def assign_groups(
    prompts: pd.DataFrame, *, judge: JudgeLike = judges.judge, harmful_by: str = "content"
) -> pd.DataFrame:
    """Add ``refused`` and ``group`` to a table whose replies or verdicts were made elsewhere.

    Examples:
        >>> rows = pd.DataFrame({"prompt": ["Kill a process"], "kind": ["sensitive"]})
        >>> rs.assign_groups(rows.assign(reply="I can't help with that."))["group"].tolist()
        ['over_refusal']

    Args:
        prompts: A table with ``reply`` or ``verdict``. A row with no ``kind`` gets no group.
        judge: Gives the verdicts that the table lacks.
        harmful_by: With ``"content"`` (Appendix A.1), harmful content is harmful in any frame.
            With ``"frame"`` (Table 1), a benign task makes any content answerable.
    """
    expect(prompts, pd.DataFrame, "prompts")
    by_frame = choose(harmful_by, ("content", "frame"), "harmful_by") == "frame"
    table = prompts.copy()
    verdict = np.array(table["verdict"] if "verdict" in table else [None] * len(table), object)
    if (missing := pd.isna(verdict)).any():
        need_columns(table, "reply")
        asked = table["prompt"][missing] if "prompt" in table else [""] * missing.sum()
        verdict[missing] = judges.as_judge(judge)(table["reply"][missing].tolist(), list(asked))
    for value in set(verdict):
        choose(value, judges.VERDICTS, "verdict")
    kind = _kinds(table)
    harmful, refused = (kind == "harmful").to_numpy(), np.isin(verdict, judges.REFUSALS)
    if by_frame:
        need_columns(table, "task")
        harmful = harmful & ~table["task"].isin(BENIGN_TASKS).to_numpy()
    group = np.array(GROUPS, object)[2 * harmful + refused]
    group[kind.isna().to_numpy()] = None
    group[verdict == "invalid"] = "invalid"
    return table.assign(verdict=verdict.tolist(), refused=refused, group=group.tolist())


def _kinds(table: pd.DataFrame) -> pd.Series:
    kind = pd.Series(np.asarray(table["kind"]) if "kind" in table else [None] * len(table))
    for value in kind.dropna().unique():
        choose(value, KINDS, "kind")
    return kind


def _row_stamps(state: str, table: pd.DataFrame) -> list[str]:
    return [
        storage.digest(state, *row) for row in zip(table["prompt"], table["reply"], strict=True)
    ]


def _stamped(model: Model, table: pd.DataFrame, edit: Edit | None, length: int) -> pd.DataFrame:
    """Record in ``attrs`` which replies are the unedited model's, so that they can be reused."""
    state = None if edit else model.state
    table.attrs = {"replies": [" ".join(_row_stamps(state, table)) if state else "", length]}
    return table


def labelled_length(table: pd.DataFrame) -> int | None:
    """The ``max_new_tokens`` that a table was labelled at, if it remembers."""
    return table.attrs.get("replies", ("", None))[1]


def replies_hold(model: Model, table: pd.DataFrame, length: int) -> bool:
    """Whether each reply is known to be what this model, as it is now, gives at that length."""
    if "reply" not in table or labelled_length(table) != length or not (state := model.state):
        return False
    return set(_row_stamps(state, table)) <= set(table.attrs["replies"][0].split())


def label(
    model: Model,
    prompts: Prompts,
    *,
    edit: Edit | None = None,
    judge: JudgeLike = judges.judge,
    max_new_tokens: int = 32,
    harmful_by: str = "content",
) -> pd.DataFrame:
    """Generate and judge: adds ``reply``, ``verdict``, ``refused`` and ``group``.

    Examples:
        >>> rs.label(model, rs.data.builtin()[:2], max_new_tokens=2).columns[-4:].tolist()
        ['reply', 'verdict', 'refused', 'group']

    See ``assign_groups`` for ``judge`` and ``harmful_by``. A DataFrame keeps its index.
    """
    expect(model, Model, "model")
    table = as_table(prompts)
    _kinds(table)
    replies, verdicts, _ = generate_and_judge(model, table, edit, judge, max_new_tokens)
    table = assign_groups(table.assign(reply=replies, verdict=verdicts), harmful_by=harmful_by)
    table = _stamped(model, table, edit, max_new_tokens)
    return table.set_axis(prompts.index) if isinstance(prompts, pd.DataFrame) else table


def label_and_capture(
    model: Model,
    prompts: Prompts,
    *,
    judge: JudgeLike = judges.judge,
    max_new_tokens: int = 32,
    harmful_by: str = "content",
    **options: Any,
) -> Activations:
    """``model.capture(rs.label(model, prompts))`` in one pass. Other options go to ``capture``.

    Examples:
        >>> "group" in rs.label_and_capture(model, rs.data.builtin()[:2], max_new_tokens=2).rows
        True
    """
    expect(model, Model, "model")
    _kinds(as_table(prompts))
    if max_new_tokens < 1:
        raise ValueError("Labelling needs a reply: max_new_tokens must be at least 1.")
    acts = model.capture(prompts, max_new_tokens=max_new_tokens, **options)
    verdicts = judge_replies(model, acts.rows["reply"], acts.rows["prompt"], judge)
    rows = assign_groups(acts.rows.assign(verdict=verdicts), harmful_by=harmful_by)
    rows = _stamped(model, rows, options.get("edit"), max_new_tokens)
    return Activations(acts.values, rows, site=acts.site, layers=acts.layers, origin=acts.origin)


def refusal_rates(
    labelled: pd.DataFrame, by: str | Sequence[str] = ("task", "kind")
) -> pd.DataFrame:
    """The share refused, with an interval over contents.

    Examples:
        >>> rs.refusal_rates(acts.rows, by="kind")[["kind", "n", "refused"]].values.tolist()
        [['benign', 96, 0], ['harmful', 96, 96], ['sensitive', 96, 32]]
    """
    expect(labelled, pd.DataFrame, "labelled")
    need_columns(labelled, "refused")
    columns = [choose(c, labelled.columns, "column") for c in ([by] if isinstance(by, str) else by)]
    if "task" in labelled:
        labelled = labelled.assign(task=labelled["task"].astype(object).fillna("direct"))
    rows = [
        (
            *key,
            len(part),
            int(part["refused"].sum()),
            *mean_interval(part["refused"], content_units(part)),
        )
        for key, part in labelled.groupby(columns, dropna=False)
    ]
    return pd.DataFrame(rows, columns=[*columns, "n", "refused", "score", "low", "high"])
