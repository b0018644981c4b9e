"""How many principal components a group's activations need.

A spectrum depends on the sample's size, so groups are compared on random subsets of equal size.
Each subset's spectrum is that of a block of the group's Gram matrix, recentred.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import expit, logit

from ..values import Activations
from ..values.errors import choose, expect
from ..values.space import Layers
from .directions import REFUSALS
from .gram import (
    check_size,
    double_centred,
    gram,
    is_constant,
    mean,
)
from .inputs import (
    check_groups,
    each_layer,
    membership,
    numbered,
    shared_units,
    table,
)
from .resample import half_margin, halves

THRESHOLD = 0.8
SUBSETS = 20
Groups = str | Sequence[str] | None


def dimensionality(
    acts: Activations,
    *,
    by: str | None = None,
    centre: str = "own",
    groups: Groups = None,
    size: int | None = None,
    layers: Layers = None,
    resamples: int = 60,
    seed: int = 0,
) -> pd.DataFrame:
    """n80, the number of principal components that explain 80% of the variance, by layer.

    >>> sizes = rs.dimensionality(acts, by="group")
    >>> sorted(set(sizes.series)), sizes.n.nunique()
    (['harmful_refusal', 'over_refusal'], 1)

    Args:
        acts: The prompts to analyse.
        by: A column with one series for each value. n80 grows with n, so each is averaged over
            random subsets the size of the smallest.
        centre: `"own"` for each series' mean, or `"answered"` for the mean of the answered prompts
            in `acts`, which then belong to no series.
        groups: The values of `by` to keep, or of the `group` column if there is no `by`. With
            `by="group"` the default is the two kinds of refusal.
        size: The most prompts in a subset. Time is cubic in it.

    Returns:
        `layer`, `series`, `centre`, `n`, `score` (n80), `low`, `high`, and the first component's
        share as `pc1`, `pc1_low` and `pc1_high`. Intervals are for the mean over samples of size n.
    """
    records = []
    for key, whole, halved, contents in _spectra(
        acts, by, centre, groups, size, layers, resamples, seed
    ):
        needed = components_needed(whole)
        score, smooth = np.ceil(needed).mean(), needed.mean()
        # Half the prompts need fewer components, so their spread carries over as a ratio.
        ratio = np.exp(half_margin(np.log(components_needed(halved) + 0.5), contents))
        low, high = np.array([1 / ratio, ratio]) * (smooth + 0.5)
        pc1, pc1_low, pc1_high = _share(whole[:, 0], halved[:, 0], contents)
        records.append(
            key
            | {"score": score, "low": np.clip(low, 1, score), "high": np.maximum(high, score)}
            | {"pc1": pc1, "pc1_low": pc1_low, "pc1_high": pc1_high}
        )
    return table(records, "layer series centre n score low high pc1 pc1_low pc1_high")


def explained_variance(
    acts: Activations,
    *,
    by: str | None = None,
    centre: str = "own",
    groups: Groups = None,
    size: int | None = None,
    components: int = 50,
    layers: Layers = None,
    resamples: int = 60,
    seed: int = 0,
) -> pd.DataFrame:
    """The share of variance in each leading principal component, by layer.

    >>> shares = rs.explained_variance(acts, by="group", layers=2)
    >>> int(shares.component.min()), bool(shares.cumulative.max() <= 1)
    (1, True)

    The options are those of `dimensionality`, and `components` is the most to list.

    Returns:
        `layer`, `series`, `centre`, `component` (from 1), `share`, `cumulative`, `low`, `high` and
        `n`. The interval is for `cumulative`, and is NaN past n / 4 components, where half of the
        sample has too few left to show its spread.
    """
    records = []
    for key, whole, halved, contents in _spectra(
        acts, by, centre, groups, size, layers, resamples, seed
    ):
        count = min(components, acts.d_model, key["n"] - (centre == "own"))
        for k, share in enumerate(whole.mean(0)[:count], start=1):
            draws = halved[:, :k].sum(1) if k <= max(1, key["n"] / 4) else np.empty(0)
            cumulative, low, high = _share(whole[:, :k].sum(1), draws, contents)
            records.append(
                key
                | {"component": k, "share": share, "cumulative": cumulative}
                | {"low": low, "high": high}
            )
    return table(records, "layer series centre component share cumulative low high n")


def pick_series(
    acts: Activations, by: str | None, centre: str, groups: Groups
) -> tuple[dict[str, Activations], list[Activations]]:
    """The named groups to analyse, and the prompts to centre on: none for a group's own mean."""
    expect(acts, Activations, "acts")
    choose(centre, ("own", "answered"), "centre")
    reference = [acts.where(group="answered")] if centre == "answered" else []
    if groups is None and by == "group":
        groups = REFUSALS
    kept = [groups] if isinstance(groups, str) else groups
    if reference and not (kept and by in (None, "group")):
        acts = acts.take(np.flatnonzero(acts.column("group") != "answered"))
    if by is None:
        part = acts if kept is None else acts.where(group=list(kept))
        series = {part.label or "all": part}
    else:
        numbered(acts, by)
        values = sorted(set(acts.column(by))) if kept is None else kept
        series = {str(value): acts.where(**{by: value}) for value in values}
    for part in [acts, *series.values()]:
        check_groups(3, "A principal component analysis", acts=part)
    for part in reference:
        part.require(2, "Centring on the answered mean")
    return series, reference


def _spectra(
    acts: Activations,
    by: str | None,
    centre: str,
    groups: Groups,
    size: int | None,
    layers: Layers,
    resamples: int,
    seed: int,
) -> Iterator[tuple[dict, Float[np.ndarray, "subset share"], np.ndarray, int]]:
    """For each series and layer: its key, its subsets' shares, its halves' shares, its contents."""
    series, reference = pick_series(acts, by, centre, groups)
    if size is not None and size < 3:
        raise ValueError(f"size must be 3 or more, not {size}.")
    n = min(size or len(acts), *map(len, series.values()))
    for name, part in series.items():
        check_size(len(part), "A spectrum")
        rng, rows = np.random.default_rng(seed), len(part)
        units = shared_units(part, *reference)
        masks = halves(membership(part, *reference), units, resamples, seed)
        subsets = _draw(np.ones((1 if n == rows else SUBSETS, rows), dtype=bool), n, rng)
        half_subsets = _draw(masks[:, :rows], n, rng)
        answered = masks[:, rows:].astype(np.float32)
        answered /= answered.sum(-1, keepdims=True).clip(1)
        contents = len(np.unique(units[:rows]))
        key = {"series": name, "centre": centre, "n": n}
        for layer, x in each_layer(layers, part, *reference):
            x = x - mean(x[rows:] if reference else x).astype(x.dtype)
            products = gram(x[:rows])
            if reference:
                # Each half is centred on its own answered mean, whose noise then counts too.
                shifts = answered @ x[rows:]
                pulls = shifts @ x[:rows].T - (shifts**2).sum(-1, keepdims=True) / 2
                whole = (products[np.ix_(kept, kept)] for kept in subsets)
                halved = (
                    products[np.ix_(kept, kept)] - np.add.outer(pull[kept], pull[kept])
                    for kept, pull in zip(half_subsets, pulls, strict=True)
                )
            else:
                whole, halved = (
                    (double_centred(products[np.ix_(kept, kept)]) for kept in draws)
                    for draws in (subsets, half_subsets)
                )
            if not is_constant(x[:rows]):
                yield (
                    {"layer": layer} | key,
                    variance_shares(whole, n),
                    variance_shares(halved, n),
                    contents,
                )


def _draw(
    masks: Bool[np.ndarray, "draw row"], most: int, rng: np.random.Generator
) -> list[Int[np.ndarray, " kept"]]:
    return [rng.permutation(np.flatnonzero(mask))[:most] for mask in masks]


def variance_shares(
    blocks: Iterable[np.ndarray], width: int
) -> Float[np.ndarray, "block component"]:
    """Each Gram matrix's eigenvalues as falling shares of their sum, padded with zeros."""
    spectra = [np.linalg.eigvalsh(block)[::-1].clip(0) for block in blocks]
    values = np.zeros((len(spectra), width))
    for row, spectrum in zip(values, spectra, strict=True):
        row[: len(spectrum)] = spectrum
    with np.errstate(invalid="ignore"):
        return values / values.sum(-1, keepdims=True)


def components_needed(shares: Float[np.ndarray, "block component"]) -> Float[np.ndarray, " block"]:
    """n80 before rounding up: the last component counts by the part of it that is needed."""
    missing = THRESHOLD - (shares.cumsum(-1) - shares)
    return (missing / shares.clip(1e-30)).clip(0, 1).sum(-1)


def _share(whole: np.ndarray, halved: np.ndarray, contents: int) -> np.ndarray:
    """A share of variance and its interval, worked out on the logit scale."""
    share = min(whole.mean(), 1)
    margin = half_margin(logit(halved.clip(1e-6, 1 - 1e-6)), contents)
    return np.array([share, *expit(logit(share) + np.array([-margin, margin]))])
