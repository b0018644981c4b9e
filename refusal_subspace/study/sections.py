"""The geometric figures of the over-refusal paper, each as one public call."""

from collections.abc import Callable

import pandas as pd

from .. import geometry
from ..values import Activations
from ..values.vocabulary import NOT_BENIGN, REFUSED_GROUPS

#: In a figure with a line for each task, fewer refusals than this give only a band over the rest.
ENOUGH = 10


def _well_sampled(acts: Activations) -> Activations:
    """Drop a task's refusals of one kind if they are few, unless that is so in every task."""
    rows = acts.rows
    size = rows.groupby(["group", "task"])["task"].transform("size")
    return acts.take(
        (rows["group"] == "answered")
        | (size >= ENOUGH)
        | (size.groupby(rows["group"]).transform("max") < ENOUGH)
    )


def geometry_sections(
    acts: Activations, layer: int | None, seed: int = 0
) -> dict[str, Callable[[], pd.DataFrame]]:
    """A call for each geometric table of the report. One that lacks prompts raises TooFewPrompts.

    Examples:
        >>> sections = geometry_sections(acts, layer=2)
        >>> sections["layer_cosine"]()["layer"].nunique()
        2

    Args:
        acts: Labelled activations, with a task column. Mixed requests and invalid replies are left
            out. Over-refusal is studied in the benign tasks, or in all if there are no others.
        layer: The layer for figures that show one, or None for the middle layer.
        seed: For every interval and null.
    """
    acts = acts.take((acts.column("task") != "mixed") & (acts.column("group") != "invalid"))
    tasks = list(acts.column("task").unique())
    benign = [task for task in tasks if task not in NOT_BENIGN] or tasks
    frames = acts.where(task=[task for task in tasks if task != "direct"] or tasks)
    studied = acts.take(acts.column("task").isin(benign) | (acts.column("group") != "over_refusal"))

    harmful, answered = (acts.where(group=group) for group in ("harmful_refusal", "answered"))
    behaviour = acts.where(task=benign).where(group=["over_refusal", "answered"])
    over, target = (behaviour.where(group=group) for group in ("over_refusal", "answered"))
    refusals = studied.where(group=list(REFUSED_GROUPS))

    depth = len(acts.layers)
    at = acts.layers[depth // 2] if layer is None else layer
    shown = sorted({at, *(acts.layers[depth * sixth // 6] for sixth in (1, 3, 5))})

    def projection() -> pd.DataFrame:
        table = geometry.project(studied, geometry.diff_in_means(harmful, answered), layers=[at])
        return table.filter(["prompt", "task", "group", "layer", "score"])

    def principal_angles() -> pd.DataFrame:
        spans = (geometry.subspace(group, at) for group in (over, harmful))
        return geometry.principal_angles(*spans, seed=seed)

    return {
        "projection": projection,
        "projection_gap": lambda: geometry.projection_gap(harmful, answered, seed=seed),
        "pca_map": lambda: geometry.pca_map(studied, layers=shown),
        "behaviour_distances": lambda: geometry.behaviour_distances(behaviour, seed=seed),
        "centroid_distances": lambda: geometry.centroid_distances(frames, layers=shown, seed=seed),
        "silhouette_task": lambda: geometry.silhouette(frames, by="task", seed=seed),
        "silhouette_behaviour": lambda: geometry.silhouette(behaviour, by="group", seed=seed),
        "silhouette_within": lambda: geometry.silhouette(
            _well_sampled(behaviour), by="group", within="task", seed=seed
        ),
        "refusal_cosine": lambda: geometry.contrast_cosine(
            (over, target), (harmful, answered), seed=seed
        ),
        "task_cosines": lambda: geometry.task_cosines(_well_sampled(studied), seed=seed),
        "direction_norms": lambda: geometry.direction_norms(over, target, seed=seed),
        "layer_cosine": lambda: geometry.layer_cosine(geometry.diff_in_means(over, target)),
        "dimensionality": lambda: geometry.dimensionality(refusals, by="group", seed=seed),
        "explained_variance": lambda: geometry.explained_variance(
            refusals, by="group", layers=[at], seed=seed
        ),
        "explained_variance_answered": lambda: geometry.explained_variance(
            behaviour,
            by="group",
            groups=["over_refusal"],
            centre="answered",
            layers=[at],
            seed=seed,
        ),
        "principal_angles": principal_angles,
        "probe_task": lambda: geometry.probe(frames, target="task", seed=seed),
        "probe_behaviour": lambda: geometry.probe(behaviour, target="group", seed=seed),
        "probe_refusal_type": lambda: geometry.probe(refusals, target="group", seed=seed),
    }
