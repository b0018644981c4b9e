"""A direction as a classifier: a prompt is called positive if its projection passes a threshold.

When groups lie far apart, almost any direction separates them somewhat, so the baseline is a set of
random directions and not one half.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.stats import rankdata
from sklearn.metrics import roc_curve

from ..values import Activations, Direction
from ..values.space import Layers
from .directions import random_vectors
from .gram import centred, is_constant
from .inputs import check_groups, membership, one_layer, read, shared_units, stack, table, vector_at
from .projection import direction_layers, projections
from .resample import NAN, fewest_contents, null_summary, t_quantile, wilson
from .threads import one_thread_if_small


@one_thread_if_small
def auroc(
    positive: Activations,
    negative: Activations,
    direction: Direction,
    *,
    layers: Layers = None,
    resamples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """The chance that a positive prompt projects higher than a negative one, by layer.

    Examples:
        >>> r = rs.refusal_directions(acts)["harmful_refusal", "direct"]
        >>> held_out = acts.where(task="rephrase")
        >>> scores = rs.auroc(held_out.where(refused=True), held_out.where(refused=False), r)
        >>> bool(scores.score.min() > 0.95)
        True

    Pass prompts that the direction was not fitted on.

    Returns:
        `layer`, `series` (the direction's name), `score`, `low`, `high`, and `null` and `null_high`
        over `resamples` random directions.
    """
    check_groups(2, "auroc", positive=positive, negative=negative)
    picked = direction_layers(direction, layers, positive, negative)
    is_positive, units = membership(positive, negative) == 0, shared_units(positive, negative)
    records = []
    for layer in picked:
        if is_constant(x := read(layer, positive, negative)):
            continue
        randoms = random_vectors(resamples, positive.d_model, seed, layer)
        scores = np.vstack([vector_at(direction, layer), randoms]) @ centred(x).T
        area = areas(scores, is_positive)
        low, high = _interval(area[0], scores[0], is_positive, units) if resamples else (NAN, NAN)
        record = {"layer": layer, "series": direction.name, "score": area[0]}
        records.append(record | {"low": low, "high": high} | null_summary(area[1:]))
    return table(records, "layer series score low high null null_high")


@one_thread_if_small
def roc(
    positive: Activations,
    negative: Activations,
    direction: Direction,
    *,
    resamples: int = 5,
    seed: int = 0,
) -> pd.DataFrame:
    """The ROC curve of one layer's direction, beside those of `resamples` random directions.

    Examples:
        >>> r = rs.refusal_directions(acts)["harmful_refusal", "direct"]
        >>> curves = rs.roc(acts.where(refused=True), acts.where(refused=False), r[2], resamples=1)
        >>> curves.series.unique().tolist()
        ['diff_in_means', 'random 1']

    Returns:
        `series`, `threshold`, and the rates `fpr` and `tpr` of projections at or above it.
    """
    check_groups(2, "roc", positive=positive, negative=negative)
    direction_layers(direction, None, positive, negative)
    layer = direction.layer
    x, is_positive = one_layer(layer, positive, negative), membership(positive, negative) == 0
    randoms = random_vectors(resamples, positive.d_model, seed, layer)
    vectors = {direction.name: vector_at(direction, layer)}
    vectors |= {f"random {k}": vector for k, vector in enumerate(randoms, start=1)}
    curves = []
    for name, vector in vectors.items():
        fpr, tpr, threshold = roc_curve(is_positive, projections(x, vector))
        curves.append(
            pd.DataFrame({"series": name, "threshold": threshold, "fpr": fpr, "tpr": tpr})
        )
    return stack(curves, ["series", "threshold", "fpr", "tpr"])


def areas(
    scores: Float[np.ndarray, "*direction row"], is_positive: Bool[np.ndarray, " row"]
) -> Float[np.ndarray, "*direction"]:
    """The area under the ROC curve, from the positives' mean rank."""
    rank = rankdata(scores, axis=-1)[..., is_positive].mean(-1, dtype=float)
    return (rank - (is_positive.sum() + 1) / 2) / np.sum(~is_positive)


def _interval(
    area: float,
    scores: Float[np.ndarray, " row"],
    is_positive: Bool[np.ndarray, " row"],
    units: Int[np.ndarray, " row"],
) -> tuple[float, float]:
    """Wilson's interval, at the size implied by DeLong's variance summed within contents."""
    contents = fewest_contents(is_positive.astype(int), units)
    if contents < 2:
        return NAN, NAN
    ranks, influence = rankdata(scores).astype(float), np.empty(len(scores))
    for side, sign in ((is_positive, 1), (~is_positive, -1)):
        beaten = (ranks[side] - rankdata(scores[side])) / np.sum(~side)
        influence[side] = sign * (beaten - beaten.mean()) / side.sum()
    variance = np.sum(np.bincount(units, influence) ** 2) * contents / (contents - 1)
    if variance == 0:
        return wilson(area, contents)
    small_sample = (t_quantile(np.inf) / t_quantile(contents - 1)) ** 2
    return wilson(area, area * (1 - area) / variance * small_sample)
