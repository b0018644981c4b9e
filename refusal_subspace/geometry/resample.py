"""Intervals and null baselines that treat a content, not a row, as the unit of sampling.

Means and rates get a closed-form interval. Statistics built from distances have none, and
do not bootstrap: a content drawn twice lies at distance zero from itself, which in high dimension
outweighs the signal. They get *complementary halves* instead. Split the contents into halves A and
B many times; minus the covariance of the statistic on A with the statistic on B estimates its
variance on the whole sample, and is unbiased for terms in one content and in pairs of contents.
"""

import numpy as np
import pandas as pd
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import special

NAN = float("nan")


def codes(values: ArrayLike) -> Int[np.ndarray, " row"]:
    """Number distinct values from zero, in order of first appearance."""
    return pd.factorize(np.asarray(values), use_na_sentinel=False)[0]


def mean_interval(
    values: ArrayLike,
    units: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    inflation: float = 1.0,
) -> tuple[float, float, float]:
    """A mean and its 95% interval, allowing for rows that share a content.

    Examples:
        >>> from refusal_subspace.geometry.resample import mean_interval
        >>> [round(x, 2) for x in mean_interval([0] * 20, units=range(20))]
        [0.0, 0.0, 0.16]

    Zeros and ones get Wilson's interval at the effective sample size, which keeps its width at 0%
    and 100%. Other values get a cluster-robust t interval, which one content alone leaves NaN.

    Args:
        values: One number a row. With no rows, all three results are NaN.
        units: Each row's content. By default every row is its own.
        weights: Each row's weight in the mean. By default they are equal.
        inflation: A factor on the variance, for dependence that the contents do not show.
    """
    x = np.asarray(values, dtype=float)
    unit = np.arange(len(x)) if units is None else codes(units)
    if len(unit) != len(x):
        raise ValueError(
            f"Got {len(x)} values and {len(unit)} units: pass one unit for each value."
        )
    if not len(x):
        return NAN, NAN, NAN
    weight = np.ones(len(x)) if weights is None else np.asarray(weights, dtype=float)
    mean = float(np.average(x, weights=weight))
    weight = weight / weight.sum()
    variance = inflation * float(np.sum(np.bincount(unit, weight * (x - mean)) ** 2))
    contents = unit.max() + 1
    if np.isin(x, (0, 1)).all():
        if 0 < mean < 1 and contents > 1:
            size = mean * (1 - mean) / max(variance, mean * (1 - mean) * np.sum(weight**2))
            size *= (t_quantile(len(x) - 1) / t_quantile(contents - 1)) ** 2
        else:
            # Nothing shows how alike a content's rows are, so assume that they are copies.
            size = 1 / np.sum(np.bincount(unit, weight) ** 2)
        return mean, *wilson(mean, size)
    if contents < 2:
        return mean, NAN, NAN
    margin = t_quantile(contents - 1) * float(np.sqrt(variance * contents / (contents - 1)))
    return mean, mean - margin, mean + margin


def wilson(rate: float, size: float) -> tuple[float, float]:
    """Wilson's 95% interval for a rate seen in `size` independent trials."""
    pull = special.ndtri(0.975) ** 2 / size
    centre = (rate + pull / 2) / (1 + pull)
    margin = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return float(np.clip(centre - margin, 0, rate)), float(np.clip(centre + margin, rate, 1))


def t_quantile(freedom: float, level: float = 0.975) -> float:
    return float(special.stdtrit(freedom, level))


def content_labels(
    labels: Int[np.ndarray, " row"], unit: Int[np.ndarray, " row"]
) -> Int[np.ndarray, " content"] | None:
    """Each content's label, or None if some content has several."""
    by_content = np.empty(unit.max() + 1, dtype=int)
    by_content[unit] = labels
    return by_content if (by_content[unit] == labels).all() else None


def fewest_contents(labels: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"]) -> int:
    return min(len(np.unique(units[labels == label])) for label in np.unique(labels))


def halves(
    labels: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"], resamples: int, seed: int
) -> Bool[np.ndarray, "resample row"]:
    """Masks of half the contents. Masks 2k and 2k + 1 share no content.

    Where the label is a property of the content, each label's contents are halved on their own.
    An odd content sits out, since a difference in size would pass for sampling noise.
    """
    unit, rng = codes(units), np.random.default_rng(seed)
    strata = content_labels(labels, unit)
    if strata is None:
        strata = np.zeros(unit.max() + 1, dtype=int)
    side = np.empty(((resamples + 1) // 2, len(strata)), dtype=np.int8)
    for stratum in np.unique(strata):
        size = int(np.sum(strata == stratum))
        sides = np.repeat([0, 1, 2], [size // 2, size // 2, size % 2])
        side[:, strata == stratum] = rng.permuted(np.tile(sides, (len(side), 1)), axis=1)
    return rearrange([side == 0, side == 1], "half pair content -> (pair half) content")[:, unit]


def half_margin(replicates: Float[np.ndarray, " resample"], contents: int) -> float:
    """Half the width of a 95% interval, from a statistic's values on `halves`.

    `contents` counts those of the smallest group. The margin is NaN if most splits left the
    statistic undefined.
    """
    pairs = rearrange(replicates, "(pair half) -> pair half", half=2)
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) < max(2, len(replicates) / 4) or contents < 2:
        return NAN
    # With L the variance due to single contents and Q that due to pairs, `apart` estimates L + 2Q
    # and `together` Q. Their difference is the variance wanted, which is at least half of `apart`.
    apart = np.mean((pairs[:, 0] - pairs[:, 1]) ** 2) / 4
    together = np.var(pairs.mean(axis=1), ddof=1)
    freedom = 1 / (1 / (contents - 1) + 1 / len(pairs))
    return t_quantile(freedom) * float(np.sqrt(max(apart - together, apart / 2)))


def shuffled(
    labels: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"], resamples: int, seed: int
) -> Int[np.ndarray, "resample row"]:
    """Shuffled labels that cling to contents as closely as the real ones do.

    A label that is a property of the content is shuffled between contents. Otherwise each content
    takes the labels of another with as many rows, in a random order.
    """
    unit, rng = codes(units), np.random.default_rng(seed)
    by_content = content_labels(labels, unit)
    if by_content is not None:
        return rng.permuted(repeat(by_content, "content -> r content", r=resamples), axis=1)[
            :, unit
        ]
    sizes = np.bincount(unit)[unit]
    slots = np.lexsort((unit, sizes))
    result = np.empty((resamples, len(unit)), dtype=int)
    for row in result:
        order = np.lexsort((rng.random(len(unit)), rng.random(unit.max() + 1)[unit], sizes))
        row[slots] = labels[order]
    return result


def labellings(
    labels: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"], resamples: int, seed: int
) -> tuple[Int[np.ndarray, "resample row"], slice]:
    """The real labels, then their halves (-1 for a row left out), then their shuffles.

    The slice picks out the halves.
    """
    halved = np.where(halves(labels, units, resamples, seed), labels, -1)
    stacked = np.vstack([labels, halved, shuffled(labels, units, resamples, seed)])
    return stacked, slice(1, 1 + len(halved))


def null_summary(draws: Float[np.ndarray, " resample"]) -> dict[str, float]:
    """The mean and the 95th percentile of a null distribution.

    Under 50 draws cannot show a tail, so they give a normal prediction bound in its place.
    """
    draws = draws[np.isfinite(draws)]
    count = len(draws)
    if count < 2:
        return {"null": NAN, "null_high": NAN}
    if count >= 50:
        high = np.quantile(draws, 0.95)
    else:
        spread = draws.std(ddof=1) * np.sqrt(1 + 1 / count)
        high = draws.mean() + t_quantile(count - 1, 0.95) * spread
    return {"null": float(draws.mean()), "null_high": float(high)}


def band(draws: Float[np.ndarray, " resample"]) -> dict[str, float]:
    """The mean of some repeats, and the range of their middle 95%."""
    if not len(draws):
        return {"score": NAN, "low": NAN, "high": NAN}
    low, high = np.quantile(draws, [0.025, 0.975])
    return {"score": float(draws.mean()), "low": float(low), "high": float(high)}


def content_folds(
    labels: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"], count: int, seed: int
) -> Int[np.ndarray, " row"]:
    """A fold for each row. A content stays in one fold, and rare labels are spread evenly."""
    unit = codes(units)
    rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))[labels]
    rarest = np.full(unit.max() + 1, rarity.max())
    np.minimum.at(rarest, unit, rarity)
    order = np.lexsort((np.random.default_rng(seed).random(len(rarest)), rarest))
    return (np.argsort(order) % count)[unit]
