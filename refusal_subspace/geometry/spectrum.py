"""How many principal components a group's activations need.

A spectrum depends on the sample's size, so groups are compared on random subsets of equal size.
Each subset's spectrum is that of a block of the group's Gram matrix, recentred. Half a sample has
too different a spectrum to stand for the whole, so intervals come from a jackknife that removes a
fifth of a subset, content by content.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit, logit

from ..values import Activations
from ..values.errors import choose, expect
from ..values.space import Layers
from ..values.vocabulary import REFUSED_GROUPS
from .gram import check_size, double_centred, gram, is_constant, mean
from .inputs import check_groups, each_layer, numbered, shared_units, table
from .resample import NAN, t_quantile
from .threads import one_thread_if_small

THRESHOLD = 0.8
SUBSETS = 20
Groups = str | Sequence[str] | None


class Spectra(NamedTuple):
    """One group's shares of variance: in each subset, and in each less a fifth, taken in turn."""

    whole: Float[np.ndarray, "subset component"]
    reduced: Float[np.ndarray, "resample component"]
    contents: int
    #: The part of the group's contents that a subset holds.
    reach: float

    def margin(self, statistic: Callable[[np.ndarray], np.ndarray]) -> float:
        """Half the width of a 95% interval for a statistic's mean over the subsets."""
        (resamples, n), whole = self.reduced.shape, statistic(self.whole)
        if min(resamples, self.contents) < 2:
            return NAN
        removed = max(1, n // 5)
        changes = statistic(self.reduced) - np.resize(whole, resamples)
        variance = changes.var(ddof=1) * (n - removed) / removed * self.reach
        freedom = 1 / (1 / (self.contents - 1) + 1 / (resamples - 1))
        return t_quantile(freedom) * float(np.sqrt(variance + whole.var() / len(whole)))

    def cumulative(self, k: int) -> Float[np.ndarray, " 3"]:
        """The share of the first k components and its interval, found on the logit scale."""
        share = min(self.whole[:, :k].sum(1).mean(), 1)
        margin = self.margin(lambda shares: logit(shares[:, :k].sum(1).clip(1e-6, 1 - 1e-6)))
        return np.array([share, *expit(logit(share) + np.array([-margin, margin]))])


@one_thread_if_small
def dimensionality(
    acts: Activations,
    *,
    by: str | None = None,
    centre: str = "own",
    groups: Groups = None,
    size: int | None = None,
    layers: Layers = None,
    resamples: int = 40,
    seed: int = 0,
) -> pd.DataFrame:
    """n80, the number of principal components that explain 80% of the variance, by layer.

    Examples:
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
    for key, spectra in _spectra(acts, by, centre, groups, size, layers, resamples, seed):
        needed = components_needed(spectra.whole)
        # Rounding up adds half a component on average, and would hide small changes.
        ratio = np.exp(spectra.margin(lambda shares: np.log(components_needed(shares) + 0.5)))
        score, middle = np.ceil(needed).mean(), needed.mean() + 0.5
        pc1, pc1_low, pc1_high = spectra.cumulative(1)
        records.append(
            key
            | {"score": score, "low": np.clip(middle / ratio, 1, score)}
            | {"high": np.maximum(middle * ratio, score)}
            | {"pc1": pc1, "pc1_low": pc1_low, "pc1_high": pc1_high}
        )
    return table(records, "layer series centre n score low high pc1 pc1_low pc1_high")


@one_thread_if_small
def explained_variance(
    acts: Activations,
    *,
    by: str | None = None,
    centre: str = "own",
    groups: Groups = None,
    size: int | None = None,
    components: int = 50,
    layers: Layers = None,
    resamples: int = 40,
    seed: int = 0,
) -> pd.DataFrame:
    """The share of variance in each leading principal component, by layer.

    Examples:
        >>> shares = rs.explained_variance(acts, by="group", layers=2)
        >>> int(shares.component.min()), bool(shares.cumulative.max() <= 1)
        (1, True)

    The options are those of `dimensionality`, and `components` is the most to list.

    Returns:
        `layer`, `series`, `centre`, `component` (from 1), `share`, `cumulative`, `low`, `high` and
        `n`. The interval is for `cumulative`, and is NaN past n / 2 components, where the
        jackknife has too few prompts left to show its spread.
    """
    records = []
    for key, spectra in _spectra(acts, by, centre, groups, size, layers, resamples, seed):
        count = min(components, acts.d_model, key["n"] - (centre == "own"))
        for k, share in enumerate(spectra.whole.mean(0)[:count], start=1):
            cumulative, low, high = spectra.cumulative(k)
            records.append(
                key
                | {"component": k, "share": share, "cumulative": cumulative}
                | ({"low": low, "high": high} if k <= key["n"] / 2 else {"low": NAN, "high": NAN})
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
        groups = REFUSED_GROUPS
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
) -> Iterator[tuple[dict, Spectra]]:
    series, reference = pick_series(acts, by, centre, groups)
    if size is not None and size < 3:
        raise ValueError(f"size must be 3 or more, not {size}.")
    n = min(size or len(acts), *map(len, series.values()))
    fewest = min(part.units().max() + 1 for part in series.values())
    for name, part in series.items():
        check_size(len(part), "A spectrum")
        rng, rows = np.random.default_rng(seed), len(part)
        units = shared_units(part, *reference)
        subsets = [_subset(part, n, fewest, rng) for _ in range(1 if n == rows else SUBSETS)]
        order = rng.random((resamples, units.max() + 1))[:, units]
        kept = [
            subset[np.argsort(rank[subset])[: n - max(1, n // 5)]]
            for rank, subset in zip(order, cycle(subsets))
        ]
        # Each jackknife sample is centred on its own answered mean, whose noise then counts too.
        answered = order[:, rows:].argsort().argsort() < 0.8 * (len(units) - rows)
        weights = (answered / answered.sum(-1, keepdims=True).clip(1)).astype(np.float32)
        contents = len(np.unique(units[:rows]))
        reach = float(np.mean([len(np.unique(units[subset])) for subset in subsets])) / contents
        for layer, x in each_layer(layers, part, *reference):
            if is_constant(x[:rows]):
                continue
            x = x - mean(x[rows:] if reference else x).astype(x.dtype)
            products = gram(x[:rows])
            whole, reduced = ((products[np.ix_(s, s)] for s in draws) for draws in (subsets, kept))
            if reference:
                shifts = weights @ x[rows:]
                pulls = shifts @ x[:rows].T - (shifts**2).sum(-1, keepdims=True) / 2
                reduced = (
                    block - np.add.outer(pull[s], pull[s])
                    for block, pull, s in zip(reduced, pulls, kept, strict=True)
                )
            else:
                whole, reduced = (
                    (double_centred(b) for b in blocks) for blocks in (whole, reduced)
                )
            spectra = Spectra(
                variance_shares(whole, n), variance_shares(reduced, n), contents, reach
            )
            yield {"layer": layer, "series": name, "centre": centre, "n": n}, spectra


def _subset(acts: Activations, n: int, contents: int, rng: np.random.Generator) -> np.ndarray:
    """n rows from that many contents, or as few more as hold n: n80 grows with both counts."""
    units = acts.units()
    rank = rng.permutation(units.max() + 1)[units]
    return rng.permutation(np.flatnonzero(rank <= max(contents - 1, np.sort(rank)[n - 1])))[:n]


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
