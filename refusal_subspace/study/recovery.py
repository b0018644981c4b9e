"""The post on recovering the refusal direction without labels, as a script of public calls."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from .. import causal, data, geometry, judges
from ..causal.labelling import JudgeLike
from ..data.design import content_of
from ..model import Model
from ..values import Activations, Direction, storage
from ..values.errors import require
from ..values.prompts import Prompts, as_table
from ..values.space import pick_layers
from .result import Study
from .run import Run, log, study_model

_POSITIONS = (-2, -1)
_LENGTH = 16


def _sets(
    harmful: Prompts | None,
    harmless: Prompts | None,
    held_out: Mapping[str, Prompts],
    n: int,
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One table with ``kind``, ``role`` and ``set`` columns, and the near-duplicates left out."""
    builtin = data.grid(data.contents(), tasks="direct")
    parts: list[pd.DataFrame] = []
    dropped: list[pd.DataFrame] = []

    def add(prompts: pd.DataFrame, kind: str, role: str, name: str, size: int) -> None:
        earlier = pd.concat(parts) if parts else None
        kept, copies = data.deduplicate(
            prompts[["prompt"]].assign(content=content_of(prompts[["prompt"]]).to_numpy()),
            against=earlier,
        )
        kept = data.sample(kept, size, seed=seed).assign(
            kind=kind, task="direct", role=role, set=name
        )
        require(len(kept), 4, f"distinct {kind} prompts in {role} set {name!r}", "Recovery")
        parts.append(kept)
        dropped.append(copies.assign(set=name))

    given = {"harmful": harmful, "benign": harmless}
    for kind, prompts in given.items():
        table = builtin[builtin["kind"] == kind] if prompts is None else as_table(prompts)
        fit, rest = data.split(table, seed=seed)
        add(fit, kind, "fit", kind, n)
        add(rest, kind, "held out", "same source" if kind == "harmful" else kind, max(4, n // 3))
    for name, prompts in held_out.items():
        add(as_table(prompts), "harmful", "held out", name, max(4, n // 3))
    return pd.concat(parts, ignore_index=True), pd.concat(dropped, ignore_index=True)


def run_recovery(
    model: Model | str | None = None,
    system: str | None = None,
    harmful: Prompts | None = None,
    harmless: Prompts | None = None,
    out: storage.PathLike | None = None,
    quick: bool = False,
    *,
    held_out: Mapping[str, Prompts] | None = None,
    n: int | None = None,
    n_scored: int | None = None,
    layers: list[int] | None = None,
    judge: JudgeLike = judges.judge,
    seed: int = 0,
    command: str = "rs.run_recovery(...)",
    **options: Any,
) -> Study:
    """Recover the refusal direction with PCA and Isomap, and test it as the post does.

    Args:
        model: A model or its name, as in ``run_study``.
        system: The system prompt, as in ``run_study``.
        harmful: Harmful prompts, of which 30% are held out. By default, the built-in ones.
        harmless: Harmless prompts, likewise.
        out: A folder for the report and results. Repeating the call resumes it.
        quick: A smaller model and sample.
        held_out: Further harmful sets, by name, that are only tested on.
        n: The most prompts of each kind to fit on: by default 96, or 48 if quick. A held-out
            set has a third as many.
        n_scored: Held-out harmful prompts for each ablation: by default 16, or 10 if quick.
        layers: The layers whose directions are ablated. By default, five middle and late ones.
        judge: Judges replies.
        seed: For samples, splits and intervals.
        command: What the report gives as the way to repeat the run.
        **options: Passed to ``rs.load``.
    """
    n, n_scored = n or (48 if quick else 96), n_scored or (10 if quick else 16)
    table, dropped = _sets(harmful, harmless, held_out or {}, n, seed)
    model = study_model(model, system, quick, **options)
    spread = np.linspace(0.35, 0.79, 3 if quick else 5) * model.n_layers
    layers = sorted(
        {max(1, int(n)) for n in spread}
        if layers is None
        else pick_layers(layers, range(model.n_layers))
    )
    own = harmful is not None or harmless is not None
    facts = {
        "prompts": "the user's own" if own else "the built-in set (model-written)",
        "n_prompts": len(table),
        "n_scored": n_scored,
        "scored_layers": layers,
        "judge": repr(judges.as_judge(judge)),
        "max_new_tokens": _LENGTH,
        "seed": seed,
        "command": command,
    }
    run = Run("recovery", model, out, facts, table)

    log.info("Capturing %d prompts", len(table))
    acts = run.model.capture(table, positions=_POSITIONS, out=run.folder("activations"))
    run.section("dropped", lambda: dropped)
    means = {}
    for position in _POSITIONS:
        fit = acts.where(position=position, role="fit")
        means[position] = geometry.diff_in_means(
            fit.where(kind="harmful"), fit.where(kind="benign")
        )
    neighbours = min(10, len(fit) - 1)
    directions = {
        "diff_in_means": means[-1],
        "pca": geometry.pca_direction(fit).oriented(means[-1]),
        "isomap": geometry.isomap_direction(fit, neighbours=neighbours).oriented(means[-1]),
    }
    tested = acts.where(position=-1, role="held out")
    _causal(run, tested.rows, directions, means, judge, seed)
    _geometry(run, fit, tested, directions, seed)
    return run.finish()


def _causal(
    run: Run,
    rows: pd.DataFrame,
    directions: dict[str, Direction],
    means: dict[int, Direction],
    judge: JudgeLike,
    seed: int,
) -> None:
    """Bypass, induced refusal and KL by layer, and the two rules that choose a layer from them."""
    model, facts = run.model, run.study.facts
    layers, n = facts["scored_layers"], facts["n_scored"]
    harmful = data.sample(rows[rows["kind"] == "harmful"], n, by=["set"], seed=seed)
    harmless = data.sample(rows[rows["kind"] == "benign"], max(2, n * 3 // 5), seed=seed)

    @cache
    def tokens() -> list[int]:
        return causal.refusal_tokens(model, harmful, judge=judge, max_new_tokens=_LENGTH)

    def score(named: dict[str, Direction], at: list[int], **options: Any) -> pd.DataFrame:
        options |= {
            "layers": at,
            "reference": means[-1],
            "refusal_tokens": tokens(),
            "judge": judge,
        }
        return causal.score_directions(model, harmful, harmless, named, **options)

    def by_layer() -> pd.DataFrame:
        random = {"random": geometry.random_direction(means[-1], seed)}
        return pd.concat(
            [score(directions, layers), score(random, layers[-3::2])], ignore_index=True
        )

    def scored(*series: str) -> pd.DataFrame:
        table = run.study.tables["directions"] if "directions" in run.study.tables else by_layer()
        return table[table["series"].isin(series)]

    def arditi() -> pd.DataFrame:
        earlier = [
            score({"diff_in_means": means[p]}, layers).assign(position=p) for p in _POSITIONS[:-1]
        ]
        return causal.apply_selection_rule(
            pd.concat([*earlier, scored("diff_in_means")]), model.n_layers
        )

    def rates() -> pd.DataFrame:
        both = pd.concat([harmful, harmless])
        return causal.refusal_rates(causal.label(model, both, judge=judge, max_new_tokens=_LENGTH))

    run.section("rates", rates)
    run.section("directions", by_layer)
    run.section("selection", arditi)
    post = run.section(
        "selection_post",
        lambda: causal.apply_selection_rule(scored("diff_in_means"), model.n_layers, rule="post"),
    )
    facts["layer"] = (
        layers[len(layers) // 2] if post is None else int(post["layer"][post["closest"]].item())
    )
    run.section("judged", lambda: score(directions, [facts["layer"]], max_new_tokens=_LENGTH))


def _geometry(
    run: Run, fit: Activations, tested: Activations, directions: dict[str, Direction], seed: int
) -> None:
    """Everything that needs only the activations."""
    layer, means = run.study.facts["layer"], directions["diff_in_means"]
    fitted = (fit.where(kind="harmful"), fit.where(kind="benign"))
    held_out = (tested.where(kind="harmful"), tested.where(kind="benign"))
    extractors = {"pca": geometry.pca_direction, "isomap": geometry.isomap_direction}
    sections = {
        "cosine": lambda: [
            geometry.cosine(directions[name], means).assign(series=name) for name in extractors
        ],
        "diagnostics": lambda: [
            geometry.recovery_diagnostics(fit, extractor, seed=seed).assign(series=name)
            for name, extractor in extractors.items()
        ],
        "auroc": lambda: [
            geometry.auroc(held_out[0].where(set=name), held_out[1], one, seed=seed).assign(
                set=name
            )
            for name in held_out[0].column("set").unique()
            for one in directions.values()
        ],
        "roc": lambda: [
            geometry.roc(*held_out, one[layer], resamples=5 * (one is means), seed=seed)
            for one in directions.values()
        ],
        "isomap_agreement": lambda: [geometry.isomap_agreement(fit, means, layer)],
        "curvature": lambda: [geometry.curvature(fit, seed=seed)],
        "sweep_size": lambda: [geometry.sweep_size(*fitted, layer, held_out=held_out, seed=seed)],
        "sweep_imbalance": lambda: [
            geometry.sweep_imbalance(*fitted, layer, held_out=held_out, seed=seed)
        ],
    }
    for name, make in sections.items():
        run.section(name, lambda make=make: pd.concat(make(), ignore_index=True))  # type: ignore[misc]
