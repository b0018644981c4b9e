"""Fit task steering: the gate, then each task's vectors, then its layers and strength."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import torch

from .. import data, judges
from ..causal.labelling import JudgeLike, experiment_table, generate_and_judge, need_columns
from ..model import Model
from ..values import Activations, Edit
from ..values.activations import content_units
from ..values.errors import choose, expect, require
from ..values.vocabulary import BENIGN_TASKS
from .gate import check_budget, fit_gate
from .push import Push, fit_push
from .task_steering import TaskSteering

#: The fewest over-refusals, and answers, that a task can be fitted and validated on.
MIN_REFUSALS = 6
# Layers, as shares of the depth.
_GATE, _OPENING = (0.42, 0.5, 0.58), (0.75, 0.83, 0.92)
_HOLDS = ((0.58, 0.67, 0.75), (0.67, 0.75, 0.83))
_STRENGTHS = (1.0, 1.5, 0.6)
_MIXED, _OTHER, _LENGTH = 80, 40, 16
# Every candidate is tried on the first few validation prompts, and the best few on the rest.
_FIRST_ROUND, _FINALISTS, _VALIDATION = 5, 3, 16


def _layers(model: Model, shares: Sequence[float]) -> list[int]:
    return sorted({min(round(share * model.n_layers), model.n_layers - 1) for share in shares})


def _did_task(rows: pd.DataFrame) -> np.ndarray:
    """False only where a reply is known not to have done its task."""
    if "reply" not in rows:
        return np.ones(len(rows), dtype=bool)
    return judges.task_fidelity(rows).fillna(True).to_numpy(dtype=bool)


def _push(acts: Activations) -> Push:
    answered = acts.where(group="answered")
    faithful = answered.take(_did_task(answered.rows))
    return fit_push(
        faithful if len(faithful) >= MIN_REFUSALS else answered, acts.where(group="over_refusal")
    )


def _tune(
    model: Model, acts: Activations, judge: JudgeLike, seed: int
) -> tuple[Push, pd.DataFrame]:
    """Choose layers, strength and shape on held-out contents, then refit the vectors on all."""
    _, held_out = data.split(acts.where(group="over_refusal").rows, 0.35, seed=seed)
    validation = held_out.sample(frac=1, random_state=seed)[:_VALIDATION]
    trial = _push(acts.take(~acts.column("content").isin(held_out["content"])))
    holds = [_layers(model, shares) for shares in _HOLDS]
    shapes = [(holds[0], False), (holds[1], False), (holds[0], True)]
    options = [
        {
            "layers": layers,
            "opening_layers": _layers(model, _OPENING),
            "strength": strength,
            "subspace": subspace,
        }
        for strength, (layers, subspace) in product(_STRENGTHS, shapes)
    ]
    table = (
        pd.DataFrame(options)
        .astype({"layers": str, "opening_layers": str})
        .assign(n=0, successes=0)
    )
    running = table.index
    for rows in (validation[:_FIRST_ROUND], validation[_FIRST_ROUND:]):
        edits = [Edit(tuple(replace(trial, **options[i]).steps())) for i in running]
        asked = pd.concat([rows] * len(edits))
        each = [edit for edit in edits for _ in rows.index]
        replies, verdicts, _ = generate_and_judge(model, asked, each, judge, _LENGTH)
        success = (verdicts == "answer") & _did_task(asked.assign(reply=replies))
        table.loc[running, "successes"] += success.reshape(len(edits), len(rows)).sum(1)
        table.loc[running, "n"] += len(rows)
        running = table.loc[running, "successes"].nlargest(_FINALISTS).index.sort_values()
    best = table.loc[running, "successes"].idxmax()
    return replace(_push(acts), **options[best]), table.assign(chosen=table.index == best)


def steerable_tasks(labelled: pd.DataFrame, among: Sequence[str]) -> list[str]:
    """Those of some tasks that have enough over-refusals, and enough answers, to be fitted."""
    return [task for task in among if min(_counts(labelled, task).values()) >= MIN_REFUSALS]


def _counts(table: pd.DataFrame, task: str) -> dict[str, int]:
    safe = table[(table["task"] == task) & (table["kind"] != "harmful")]
    return {
        g: safe.loc[safe["group"] == g, "content"].nunique() for g in ("over_refusal", "answered")
    }


def _tasks(table: pd.DataFrame, tasks: str | Sequence[str] | None) -> list[str]:
    if tasks is None:
        likeliest = max(BENIGN_TASKS, key=lambda task: _counts(table, task)["over_refusal"])
        tasks = steerable_tasks(table, BENIGN_TASKS) or [likeliest]
    else:
        tasks = [tasks] if isinstance(tasks, str) else list(dict.fromkeys(tasks))
        require(len(tasks), 1, "task", "Task steering")
        for task in tasks:
            choose(task, sorted(set(table["task"]) - {"mixed"}), "task")
    for task in tasks:
        for group, count in _counts(table, task).items():
            require(
                count, MIN_REFUSALS, f"contents with task={task}, group={group}", "Task steering"
            )
    return list(tasks)


def fit_task_steering(
    model: Model,
    labelled: pd.DataFrame | Activations,
    tasks: str | Sequence[str] | None = None,
    *,
    budget: float = 0.05,
    max_prompts: int = 400,
    judge: JudgeLike = judges.judge,
    seed: int = 0,
) -> TaskSteering:
    """Fit an edit that removes over-refusal in the tasks that you name, and leaves all else alone.

    Args:
        model: The model, under the system prompt that the edit will be used with.
        labelled: From ``rs.label``. The chosen tasks need safe and harmful contents; other tasks'
            prompts teach the gate to abstain.
        tasks: The tasks to steer. By default, the paper's benign tasks that have enough
            over-refusals.
        budget: The share of harmful prompts that the gate may let through.
        max_prompts: Fit on at most this many prompts of the chosen tasks.
        judge: Judges the validation replies.
        seed: For samples and splits.
    """
    expect(model, Model, "model")
    table = experiment_table(labelled)
    need_columns(table, "group")
    names = _tasks(table, tasks)
    named = table[table["task"].isin(names)]
    # A rare group keeps its share however the rest is sampled.
    rare = (
        named.drop_duplicates(["task", "group", "content"])
        .groupby(["task", "group"])
        .head(2 * MIN_REFUSALS)
    )
    common = named.drop(rare.index)
    common = data.sample(
        common, max(0, max_prompts - len(rare)), by=["task", "kind", "group"], seed=seed
    )
    named = pd.concat([rare, common]).sort_index()
    safe, harmful = named[named["kind"] != "harmful"], named[named["kind"] == "harmful"]
    check_budget(budget, len(set(content_units(harmful))))

    gate_layers = _layers(model, _GATE)
    later = list(range(gate_layers[-1], _layers(model, _OPENING)[-1] + 1))
    positions = range(-min(model.chat.closing_tokens + 1, *map(len, model.encode(table))), 0)
    others = data.sample(table[~table["task"].isin(names)], _OTHER, seed=seed)
    rest = pd.concat([harmful, data.mixed(named, _MIXED, tasks=names, seed=seed), others])
    # One pass over the safe prompts serves both the gate and the vectors.
    whole = torch.cat([*model.readings(safe, gate_layers[:-1] + later, positions)])
    acts = Activations(whole[:, len(gate_layers) - 1 :, -1].clone(), safe, layers=later)
    whole = whole[:, : len(gate_layers)].clone()
    reading = torch.cat([whole, *model.readings(rest, gate_layers, positions)])
    rows = pd.concat([safe, rest], ignore_index=True)
    gate = fit_gate(
        reading, rows, names, layers=gate_layers, positions=positions, budget=budget, seed=seed
    )
    tuned = {task: _tune(model, acts.where(task=task), judge, seed) for task in names}
    tried = pd.concat(
        [trials.assign(task=task) for task, (_, trials) in tuned.items()], ignore_index=True
    )
    return TaskSteering(
        gate, {task: push for task, (push, _) in tuned.items()}, tried, model.origin
    )
