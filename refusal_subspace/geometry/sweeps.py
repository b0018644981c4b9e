"""How recovery depends on the number of prompts, and on the share that is harmful.

Every extractor sees the same random samples, and so does the difference in means. Labels only set
the sign of an extractor's direction, to agree with its own sample's difference in means.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..values import Activations
from ..values.errors import TooFewPrompts, expect
from .classifier import areas
from .gram import centred, cosine_of, mean
from .inputs import check_groups, in_memory, membership, one_layer, shared_units, table
from .resample import band, content_folds
from .threads import one_thread_if_small
from .unsupervised import Extractor, extract, isomap_direction, pca_direction

Pair = tuple[Activations, Activations]
SIZES = (16, 32, 64, 128, 256, 512)
SHARES = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


@one_thread_if_small
def sweep_size(
    harmful: Activations,
    harmless: Activations,
    layer: int,
    *,
    sizes: Sequence[int] | None = None,
    extractors: Mapping[str, Extractor] | None = None,
    held_out: Pair | None = None,
    resamples: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Fit each extractor on balanced samples of growing size.

    Examples:
        >>> harmful, harmless = acts.where(kind="harmful"), acts.where(kind="benign")
        >>> rs.sweep_size(harmful, harmless, 2, sizes=[16], resamples=2).series.unique().tolist()
        ['diff_in_means', 'pca', 'isomap']

    Args:
        harmful: The harmful prompts to sample from.
        harmless: The harmless prompts to sample from.
        layer: The layer to fit at.
        sizes: Total prompts in a sample. By default, the powers of two from 16 to 512 that fit.
        extractors: Extractors by name; by default PCA and Isomap. The difference in means is always
            added, as `"diff_in_means"`.
        held_out: `(harmful, harmless)` prompts for the AUROC. By default a quarter of the contents
            is set aside.
        resamples: The number of samples of each size.

    Returns:
        `series`, `size`, `metric`, `score`, `low` and `high`: the mean over samples and their
        middle 95%. The metrics are `"cosine"`, with the difference in means of all the prompts
        sampled from, and `"auroc"`.
    """
    fit, test = _split(harmful, harmless, held_out, seed)
    if sizes is None:
        sizes = [size for size in SIZES if size <= 2 * min(map(len, fit))] or SIZES[:1]
    counts = {size: (size // 2, size - size // 2) for size in sizes}
    return _sweep("size", counts, fit, test, layer, extractors, resamples, seed)


@one_thread_if_small
def sweep_imbalance(
    harmful: Activations,
    harmless: Activations,
    layer: int,
    *,
    shares: Sequence[float] = SHARES,
    size: int | None = None,
    extractors: Mapping[str, Extractor] | None = None,
    held_out: Pair | None = None,
    resamples: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Fit each extractor on samples of one size, with a growing share of harmful prompts.

    Examples:
        >>> harmful, harmless = acts.where(kind="harmful"), acts.where(kind="benign")
        >>> rs.sweep_imbalance(harmful, harmless, 2, shares=[0.2], resamples=2).shape
        (6, 6)

    `size` is by default the smaller set's, up to 256. The other options and the result are those of
    `sweep_size`, with `share` in place of `size`.
    """
    if not all(0 < share < 1 for share in shares):
        raise ValueError(f"Each share must lie strictly between 0 and 1, and got {list(shares)}.")
    fit, test = _split(harmful, harmless, held_out, seed)
    total = min(256, *map(len, fit)) if size is None else size
    taken = {share: int(np.clip(round(share * total), 1, total - 1)) for share in shares}
    counts = {share: (count, total - count) for share, count in taken.items()}
    return _sweep("share", counts, fit, test, layer, extractors, resamples, seed)


def _split(
    harmful: Activations, harmless: Activations, held_out: Pair | None, seed: int
) -> tuple[Pair, Pair]:
    check_groups(4, "A sweep", harmful=harmful, harmless=harmless)
    if held_out is not None:
        if not isinstance(held_out, tuple | list) or len(held_out) != 2:
            raise TypeError("`held_out` must be a pair of Activations: (harmful, harmless).")
        check_groups(1, "A sweep", harmful=harmful, first=held_out[0], second=held_out[1])
        return (harmful, harmless), held_out
    side = membership(harmful, harmless)
    aside = content_folds(side, shared_units(harmful, harmless), 4, seed) == 0
    fit, test = ((harmful.take(m[side == 0]), harmless.take(m[side == 1])) for m in (~aside, aside))
    check_groups(1, "A sweep's held-out quarter", harmful=test[0], harmless=test[1])
    return fit, test


def _sweep(
    axis: str,
    counts: Mapping,
    fit: Pair,
    test: Pair,
    layer: int,
    extractors: Mapping[str, Extractor] | None,
    resamples: int,
    seed: int,
) -> pd.DataFrame:
    if extractors is None:
        extractors = {"pca": pca_direction, "isomap": isomap_direction}
    expect(extractors, Mapping, "extractors")
    if resamples < 1:
        raise ValueError(f"A sweep needs resamples >= 1, not {resamples}.")
    for value, (first, second) in counts.items():
        if not (1 <= first <= len(fit[0]) and 1 <= second <= len(fit[1])):
            raise TooFewPrompts(
                f"{axis}={value} takes {first} harmful and {second} harmless prompts, but each "
                f"side needs 1, and there are {len(fit[0])} and {len(fit[1])} to fit on."
            )
    x, side = one_layer(layer, *fit), membership(*fit)
    pool, target = in_memory(x, layer, *fit), mean(x[side == 0]) - mean(x[side == 1])
    unseen, is_harmful = centred(one_layer(layer, *test)), membership(*test) == 0
    records = []
    for value, wanted in counts.items():
        found: dict[str, list[np.ndarray]] = {name: [] for name in ("diff_in_means", *extractors)}
        for repeat in range(resamples):
            rng = np.random.default_rng([seed, repeat])
            a, b = (rng.permutation(np.flatnonzero(side == s))[: wanted[s]] for s in (0, 1))
            difference, sample = mean(x[a]) - mean(x[b]), pool.take(np.concatenate([a, b]))
            for name, vectors in found.items():
                vector = difference
                if name != "diff_in_means":
                    vector = extract(extractors[name], sample, layer)
                vectors.append(vector if vector @ difference >= 0 else -vector)
        for name, vectors in found.items():
            metrics = {
                "cosine": np.array([cosine_of(vector, target) for vector in vectors]),
                "auroc": areas(np.array(vectors, dtype=np.float32) @ unseen.T, is_harmful),
            }
            records += [
                {"series": name, axis: value, "metric": metric} | band(draws)
                for metric, draws in metrics.items()
            ]
    return table(records, f"series {axis} metric score low high")
