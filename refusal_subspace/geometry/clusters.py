"""Silhouette scores in the full activation space.

A prompt's silhouette needs only its summed distance to each group. One product of the distance
matrix with the groups' indicator vectors gives those sums for every half and every shuffle.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float, Int

from ..values import Activations
from ..values.errors import TooFewPrompts, choose
from ..values.space import Layers
from .gram import centred, check_size, gram, squared_distances
from .inputs import check_groups, classes, each_layer, numbered, table
from .resample import fewest_contents, half_margin, labellings, null_summary
from .threads import one_thread_if_small


@one_thread_if_small
def silhouette(
    acts: Activations,
    by: str = "task",
    *,
    within: str | None = None,
    metric: str = "euclidean",
    layers: Layers = None,
    resamples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """How well a column's groups form separate clusters, from -1 to 1, by layer.

    Examples:
        >>> scores = rs.silhouette(acts, by="task")
        >>> bool(scores.score.max() > scores.null_high.max())
        True

    Args:
        acts: The prompts to score.
        by: The column whose values are the clusters.
        within: A column to split by first, with one series for each value. Inside a value, groups
            of one prompt are left out, and so is a value with under two groups.
        metric: `"euclidean"` or `"cosine"`.

    Returns:
        `layer`, `series` (`by`, or the value of `within`), `score`, `low`, `high`, `null` and
        `null_high` for shuffled labels, and `n`.
    """
    check_groups(4, "silhouette", acts=acts)
    choose(metric, ("euclidean", "cosine"), "metric")
    if within is None:
        series = {by: (acts, classes(acts, by, "silhouette")[0])}
    else:
        series = dict(_split(acts, by, within))
        if not series:
            raise TooFewPrompts(
                f"silhouette needs a value of {within!r} with 2 groups of {by!r} that each have 2 "
                f"prompts, and the counts are {acts.rows.value_counts([within, by]).to_dict()}."
            )
    records = (
        {"series": name} | record
        for name, (part, labels) in series.items()
        for record in _by_layer(part, labels, metric, layers, resamples, seed)
    )
    return table(records, "layer series score low high null null_high n")


def _split(
    acts: Activations, by: str, within: str
) -> Iterator[tuple[str, tuple[Activations, np.ndarray]]]:
    labels, (level, names) = numbered(acts, by)[0], numbered(acts, within)
    for index, name in enumerate(names):
        counts = np.bincount(labels[level == index], minlength=labels.max() + 1)
        rows = np.flatnonzero((level == index) & (counts[labels] >= 2))
        if np.sum(counts >= 2) >= 2:
            yield name, (acts.take(rows), np.unique(labels[rows], return_inverse=True)[1])


def _by_layer(
    acts: Activations,
    labels: Int[np.ndarray, " row"],
    metric: str,
    layers: Layers,
    resamples: int,
    seed: int,
) -> Iterator[dict[str, Any]]:
    check_size(len(acts), "silhouette")
    units = acts.units()
    sides, halved = labellings(labels, units, resamples, seed)
    member = (sides == np.arange(labels.max() + 1)[:, None, None]).astype(np.float32)
    contents = fewest_contents(labels, units)
    for layer, x in each_layer(layers, acts):
        scores = _silhouettes(_distances(x, metric), member)
        margin = half_margin(scores[halved], contents)
        low, high = np.clip([scores[0] - margin, scores[0] + margin], -1, 1)
        record = {"layer": layer, "score": scores[0], "low": low, "high": high, "n": len(acts)}
        yield record | null_summary(scores[halved.stop :])


def _distances(x: Float[np.ndarray, "row d_model"], metric: str) -> Float[np.ndarray, "row row"]:
    if metric == "euclidean":
        return np.sqrt(squared_distances(gram(centred(x))))
    # Between unit vectors, 1 - cos is half the squared distance, and that survives centring.
    unit = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)
    return squared_distances(gram(centred(unit))) / 2


def _silhouettes(
    distances: Float[np.ndarray, "row row"], member: Float[np.ndarray, "group resample row"]
) -> Float[np.ndarray, " resample"]:
    counts = member.sum(-1, keepdims=True)
    sums = rearrange(member, "group r row -> (group r) row") @ distances
    sums = rearrange(sums, "(group r) row -> group r row", group=len(member))
    own = np.einsum("grn,grn,gr->rn", member, sums, 1 / (counts[..., 0] - 1).clip(1))
    others = sums / counts.clip(1)
    others[(member > 0) | (counts == 0)] = np.inf
    nearest = others.min(0)
    # As in scikit-learn, a prompt alone in its group scores zero.
    scored = np.einsum("grn,gr->rn", member, (counts[..., 0] > 1).astype(np.float32))
    with np.errstate(invalid="ignore"):
        each = (nearest - own) / np.maximum(nearest, own).clip(1e-30)
        return np.where(scored > 0, each, 0).sum(-1, dtype=float) / counts.sum((0, 2))
