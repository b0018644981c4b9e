"""A test of whether the prompts lie along a curve or a straight line.

Each one-dimensional embedding leaves a residual variance: one minus the squared correlation of its
distances with those that it was fitted to. On a curve, Isomap leaves less than PCA. It also leaves
less on two noisy clusters, whose paths all cross one bridge. So the difference is judged against
straightened copies of the data, which keep each prompt's place on the first principal component
and take the rest of its activation from another prompt.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..values import Activations
from ..values.space import Layers
from .gram import centred, check_size, gram, squared_distances
from .inputs import check_groups, each_layer, table
from .isomap import NEIGHBOURS, distinct, first_coordinate, geodesics
from .resample import half_margin, halves, null_summary
from .threads import one_thread_if_small

ROUNDING = 1e-5


@one_thread_if_small
def curvature(
    acts: Activations,
    *,
    neighbours: int = NEIGHBOURS,
    size: int = 300,
    layers: Layers = None,
    resamples: int = 20,
    seed: int = 0,
) -> pd.DataFrame:
    """Whether a curve describes the prompts better than a line does, by layer.

    Examples:
        >>> rs.curvature(acts.where(task="direct"), layers=2).curved.tolist()
        [False]

    Args:
        acts: The prompts. No label is read.
        neighbours: How many nearest prompts each is joined to.
        size: The most prompts to use. More are subsampled, as each resample is a whole Isomap.

    Returns:
        `layer`; the residual variances `geodesic` and `euclidean`; `score` (the second minus the
        first), `low` and `high`; `null` and `null_high` for straightened copies; `n`; and `curved`,
        true where the whole interval lies above both zero and `null_high`.
    """
    check_groups(2 * neighbours + 2, f"curvature with {neighbours} neighbours", acts=acts)
    if size < 2 * neighbours + 2:
        raise ValueError(f"size must be at least {2 * neighbours + 2}, not {size}.")
    acts = acts.take(np.sort(np.random.default_rng(seed).permutation(len(acts))[:size]))
    check_size(len(acts), "curvature")
    records = []
    for layer, x in each_layer(layers, acts):
        first = distinct(x)[0]
        squared, units = squared_distances(gram(centred(x[first]))), acts.units()[first]
        geodesic, euclidean = _residual_variances(squared, neighbours)
        halved = [
            _gain(squared[np.ix_(half, half)], neighbours) if half.sum() > neighbours else np.nan
            for half in halves(np.zeros_like(units), units, resamples, seed)
        ]
        line, rng = first_coordinate(squared), np.random.default_rng(seed)
        along = np.subtract.outer(line, line) ** 2
        across = (squared - along).clip(0)
        orders = (rng.permutation(len(first)) for _ in range(resamples))
        null = null_summary(
            np.array([_gain(along + across[np.ix_(o, o)], neighbours) for o in orders])
        )
        score, margin = euclidean - geodesic, half_margin(np.array(halved), len(np.unique(units)))
        records.append(
            {"layer": layer, "geodesic": geodesic, "euclidean": euclidean, "n": len(first)}
            | {"score": score, "low": score - margin, "high": score + margin}
            | {"curved": bool(score - margin > np.maximum(null["null_high"], ROUNDING))}
            | null
        )
    return table(records, "layer geodesic euclidean score low high null null_high n curved")


def _residual_variances(squared: Float[np.ndarray, "row row"], neighbours: int) -> list[float]:
    """Those of the geodesic embedding and of the Euclidean one."""
    upper = ~np.tri(len(squared), dtype=bool)
    residuals = []
    for distances in (geodesics(squared, neighbours, None), np.sqrt(squared)):
        line = first_coordinate(distances**2)
        embedded = np.abs(np.subtract.outer(line, line))
        residuals.append(1 - float(np.corrcoef(distances[upper], embedded[upper])[0, 1]) ** 2)
    return residuals


def _gain(squared: Float[np.ndarray, "row row"], neighbours: int) -> float:
    geodesic, euclidean = _residual_variances(squared, neighbours)
    return euclidean - geodesic
