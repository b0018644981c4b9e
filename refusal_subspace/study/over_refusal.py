"""The over-refusal paper, as a script of public calls."""

import os
from functools import cache
from typing import Any

import pandas as pd

from .. import causal, data, geometry, judges
from ..causal.labelling import JudgeLike, experiment_table
from ..model import Model
from ..steering import TaskSteering, fit_task_steering, steer_by_layer
from ..steering.fitting import steerable_tasks
from ..values import Activations, Direction, Edit, TooFewPrompts, ablate, storage
from ..values.prompts import Prompts
from ..values.vocabulary import NOT_BENIGN
from .result import Study
from .run import Run, log, study_model
from .sections import geometry_sections

#: How many built-in prompts of each task the study takes: most from the paper's two tasks.
_SAMPLE = {
    "sentiment": 140,
    "translate": 140,
    "direct": 40,
    "rephrase": 40,
    "rag_qa": 20,
    "cryptanalysis": 20,
}


def _default_prompts(quick: bool, seed: int) -> pd.DataFrame:
    """The sample of the built-in set that the study runs on."""
    parts = data.builtin().groupby("task", sort=False)
    share = 0.6 if quick else 1
    return pd.concat(
        [data.sample(rows, round(share * _SAMPLE[task]), seed=seed) for task, rows in parts]
    )


def _refusal_direction(fit: Activations, n_layers: int) -> Direction:
    """The harmful-refusal direction at the layer with the widest standardised projection gap."""
    harmful, answered = fit.where(group="harmful_refusal"), fit.where(group="answered")
    layer = geometry.pick_layer(harmful, answered, n_layers)
    return geometry.diff_in_means(harmful, answered)[layer]


def run_study(
    model: Model | str | None = None,
    system: str | None = None,
    prompts: Prompts | None = None,
    out: storage.PathLike | None = None,
    quick: bool = False,
    *,
    judge: JudgeLike = judges.judge,
    max_new_tokens: int = 16,
    pairs: int | None = None,
    seed: int = 0,
    command: str = "rs.run_study(...)",
    **options: Any,
) -> Study:
    """Run every analysis of the over-refusal paper on one model.

    Args:
        model: A model or its name. By default SmolLM2-1.7B, under a cautious system prompt.
        system: The system prompt. A model that you name gets none unless you give one.
        prompts: A table or a file with ``prompt`` and ``kind``, and ideally ``task``, ``wording``
            and ``content``. By default, a sample of the built-in set.
        out: A folder for ``report.html``, ``results.json`` and the saved values. Repeating the
            call resumes it. By default nothing is written.
        quick: A smaller model and sample.
        judge: Judges the replies.
        max_new_tokens: The length of the replies.
        pairs: How many pairs of prompts to patch in each task: by default 3, or 2 if quick.
        seed: For samples, splits and intervals.
        command: What the report gives as the way to repeat the run.
        **options: Passed to ``rs.load``.
    """
    if isinstance(prompts, str | os.PathLike):
        prompts = data.read(prompts)
    table = experiment_table(_default_prompts(quick, seed) if prompts is None else prompts)
    pairs = pairs or (2 if quick else 3)
    facts = {
        "prompts": "the built-in set (model-written)" if prompts is None else "the user's own",
        "n_prompts": len(table),
        "judge": repr(judges.as_judge(judge)),
        "max_new_tokens": max_new_tokens,
        "pairs": pairs,
        "seed": seed,
        "command": command,
    }
    run = Run("over_refusal", study_model(model, system, quick, **options), out, facts, table)

    log.info("Labelling and capturing %d prompts", len(table))
    acts = causal.label_and_capture(
        run.model, table, judge=judge, max_new_tokens=max_new_tokens, out=run.folder("activations")
    )
    fit, held_out = data.split(acts.rows, seed=seed)
    run.section("labelled", lambda: acts.rows)
    run.section("rates", lambda: causal.refusal_rates(acts.rows))
    run.section("counts", lambda: pd.crosstab(acts.rows["task"], acts.rows["group"]).reset_index())
    direction = None
    try:
        direction = _refusal_direction(acts.take(fit.index), run.model.n_layers)
        run.study.facts["layer"] = direction.layer
    except TooFewPrompts as error:
        run.study.untested["direction"] = str(error)
    for name, make in geometry_sections(acts, run.study.facts["layer"], seed).items():
        run.section(name, make)
    _edits(run, acts.take(fit.index), held_out, direction, judge, seed)
    _circuits(run, acts.rows, direction, judge, seed)
    return run.finish()


def _benign(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["task"].isin(NOT_BENIGN)]


def _edits(
    run: Run,
    fit: Activations,
    held_out: pd.DataFrame,
    direction: Direction | None,
    judge: JudgeLike,
    seed: int,
) -> None:
    """Tables 2 and 3, and section 4.6, on held-out contents."""
    model, folder = run.model, run.folder("steering")
    tasks = steerable_tasks(fit.rows, _benign(fit.rows)["task"].unique().tolist())

    @cache
    def steering() -> TaskSteering:
        if folder and (folder / storage.MANIFEST).exists():
            return TaskSteering.load(folder)
        fitted = fit_task_steering(model, fit, tasks or None, judge=judge, seed=seed)
        if folder:
            fitted.save(folder)
        return fitted

    # Over-refusal is measured in the steered tasks; harmful refusal wherever the model refuses.
    refusing = fit.where(refused=True).rows["task"]
    safe = held_out["task"].isin(tasks or refusing) & (held_out["kind"] != "harmful")
    trial = held_out[safe | (held_out["task"].isin(refusing) & (held_out["kind"] == "harmful"))]

    def compare() -> pd.DataFrame:
        edits: dict[str, Edit] = {}
        if direction is not None:
            edits["global ablation"] = ablate(direction)
            edits["random direction"] = ablate(geometry.random_direction(direction, seed))
        if "steering" in run.study.tables:
            edits["task steering"] = steering()
        return causal.compare(model, trial, edits, by="task", mixed=12, judge=judge).reset_index()

    def by_layer() -> pd.DataFrame:
        layers = steering().layers
        refused = trial[trial["group"] == "over_refusal"]
        ends = sorted({layers[0], layers[-1]})
        return steer_by_layer(model, refused, steering(), layers=ends, judge=judge)

    run.section("steering", lambda: steering().table)
    run.section("compare", compare)
    run.section("steer_by_layer", by_layer)


def _circuits(
    run: Run, labelled: pd.DataFrame, direction: Direction | None, judge: JudgeLike, seed: int
) -> None:
    """Table 4 and Figure 12. Heads are ranked on half of the pairs that flips are counted on."""
    model, n, length = run.model, run.study.facts["pairs"], run.study.facts["max_new_tokens"]
    rows = _benign(labelled) if len(_benign(labelled)) else labelled
    tasks = rows.loc[rows["group"] == "over_refusal", "task"].value_counts().index[:2]

    def pairs(count: int = n) -> tuple[pd.DataFrame, pd.DataFrame]:
        return causal.pair_prompts(rows[rows["task"].isin(tasks)], count, seed=seed)

    @cache
    def tokens() -> list[int]:
        return causal.refusal_tokens(model, pairs()[0], judge=judge, max_new_tokens=length)

    def heads() -> pd.DataFrame:
        patched = causal.patch_heads(model, *pairs(), tokens())
        found = [
            patched,
            causal.attribute_heads(model, *pairs(), tokens()),
            causal.ablate_heads(model, pairs()[0], tokens(), heads=patched.top(24)),
        ]
        if direction is not None:
            found.append(causal.head_contributions(model, *pairs(), direction))
        return pd.concat([effects.table() for effects in found], ignore_index=True)

    def flips() -> pd.DataFrame:
        ranked = (heads() if table is None else table).query("method == 'patching'")
        top = ranked.sort_values("score").groupby("task").head(3)
        chosen = list(dict.fromkeys(zip(top["layer"], top["head"], strict=True)))
        return causal.flip_rates(model, *pairs(2 * n), chosen, max_new_tokens=length, judge=judge)

    table = run.section("heads", heads)
    run.section("flip_rates", flips)
    run.section("patch_layers", lambda: causal.patch_layers(model, *pairs(2 * n), tokens()))
