"""Euclidean distances between the centroids of groups.

`score` is the plain distance, which noise inflates more the smaller the groups are. `corrected`
removes that inflation (see `cells`), so it is the one to compare between groups of unlike size.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from ..values import Activations
from ..values.space import Layers
from .cells import Cells, Product
from .inputs import check_groups, classes, each_layer, membership, numbered, shared_units, table
from .resample import fewest_contents, half_margin, labellings, null_summary
from .threads import one_thread_if_small

COLUMNS = "score low high null null_high corrected corrected_low corrected_high"


@one_thread_if_small
def centroid_distances(
    acts: Activations,
    by: str = "task",
    *,
    layers: Layers = None,
    resamples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """The distance between each two groups' centroids, by layer.

    Examples:
        >>> distances = rs.centroid_distances(acts, by="task")
        >>> list(distances.columns[:6])
        ['layer', 'a', 'b', 'score', 'low', 'high']

    Returns:
        One row for each `layer` and unordered pair `a`, `b`. `score`, `low` and `high` are for the
        plain distance at this sample size, and `null` and `null_high` for shuffled labels.
        `corrected`, `corrected_low` and `corrected_high` are for the distance between true means.
    """
    check_groups(2, "centroid_distances", acts=acts)
    labels, names = classes(acts, by, "centroid_distances")
    units = acts.units()
    pairs = list(combinations(range(len(names)), 2))
    rows = [np.isin(labels, pair) for pair in pairs]
    contents = [fewest_contents(labels[both], units[both]) for both in rows]
    records = (
        {"layer": layer, "a": names[a], "b": names[b]} | _summary(square, count, halved)
        for layer, squares, halved in _squares((acts,), labels, layers, resamples, seed)
        for (a, b), square, count in zip(pairs, squares, contents, strict=True)
    )
    return table(records, f"layer a b {COLUMNS}")


@one_thread_if_small
def direction_norms(
    a: Activations, b: Activations, *, layers: Layers = None, resamples: int = 200, seed: int = 0
) -> pd.DataFrame:
    """The length of `diff_in_means(a, b)`, by layer.

    Examples:
        >>> over, answered = acts.where(group="over_refusal"), acts.where(group="answered")
        >>> norms = rs.direction_norms(over, answered)
        >>> bool((norms.low <= norms.score).all())
        True

    Returns:
        `layer`, and the statistics of `centroid_distances`.
    """
    check_groups(2, "direction_norms", a=a, b=b)
    return table(_distance((a, b), membership(a, b), layers, resamples, seed), f"layer {COLUMNS}")


@one_thread_if_small
def behaviour_distances(
    acts: Activations, *, layers: Layers = None, resamples: int = 200, seed: int = 0
) -> pd.DataFrame:
    """The distance from over-refused to answered prompts: within each task, and pooled.

    Examples:
        >>> {"pooled", "between tasks"} <= set(rs.behaviour_distances(acts).series)
        True

    Returns:
        `layer`, `series` and the statistics of `centroid_distances`. The series are each task with
        2 or more prompts on both sides, `"pooled"`, and for scale `"between tasks"`: the root mean
        square of the distances between task centroids.
    """
    check_groups(2, "behaviour_distances", acts=acts)
    refused, answered = acts.where(group="over_refusal"), acts.where(group="answered")
    check_groups(2, "behaviour_distances", refused=refused, answered=answered)
    task, names = numbered(acts, "task")
    series: list[tuple[str, tuple[Activations, ...], np.ndarray]] = []
    for name in names:
        rows = [np.flatnonzero(g.column("task").astype(str) == name) for g in (refused, answered)]
        if min(map(len, rows)) >= 2:
            pair = refused.take(rows[0]), answered.take(rows[1])
            series.append((name, pair, membership(*pair)))
    series.append(("pooled", (refused, answered), membership(refused, answered)))
    usable = np.flatnonzero(np.bincount(task)[task] >= 2)
    found, labels = np.unique(task[usable], return_inverse=True)
    if len(found) >= 2:
        series.append(("between tasks", (acts.take(usable),), labels))
    records = (
        {"series": name} | record
        for name, groups, sides in series
        for record in _distance(groups, sides, layers, resamples, seed)
    )
    return table(records, f"layer series {COLUMNS}")


def _squares(
    groups: tuple[Activations, ...],
    labels: Int[np.ndarray, " row"],
    layers: Layers,
    resamples: int,
    seed: int,
) -> Iterator[tuple[int, list[Product], slice]]:
    """Each layer's squared distance between each pair of labels, in each labelling."""
    units = shared_units(*groups)
    sides, halved = labellings(labels, units, resamples, seed)
    cells = Cells(sides, units, np.zeros_like(labels))
    pairs = list(combinations(range(labels.max() + 1), 2))
    for layer, x in each_layer(layers, *groups):
        both = np.stack(cells.separations(x))
        both[:, cells.pairs == 0] = np.nan
        squares = [both[..., a, b] - (both[..., a, a] + both[..., b, b]) / 2 for a, b in pairs]
        yield layer, [Product(*square) for square in squares], halved


def _distance(
    groups: tuple[Activations, ...],
    labels: Int[np.ndarray, " row"],
    layers: Layers,
    resamples: int,
    seed: int,
) -> Iterator[dict[str, Any]]:
    contents = fewest_contents(labels, shared_units(*groups))
    for layer, squares, halved in _squares(groups, labels, layers, resamples, seed):
        yield {"layer": layer} | _summary(Product(*np.mean(squares, axis=0)), contents, halved)


def _summary(square: Product, contents: int, halved: slice) -> dict[str, float]:
    def roots(estimate: float, draws: np.ndarray) -> np.ndarray:
        margin = half_margin(draws[halved], contents)
        return np.sqrt(np.clip([estimate, estimate - margin, estimate + margin], 0, None))

    values = [*roots(square.plain[0], square.doubled), *roots(square.crossed[0], square.crossed)]
    names = ("score", "low", "high", "corrected", "corrected_low", "corrected_high")
    null = null_summary(np.sqrt(square.plain[halved.stop :].clip(0)))
    return dict(zip(names, values, strict=True)) | null
