"""Agreement and Cohen's kappa between a judge and reference labels.

Both are functions of the confusion table, so the bootstrap redraws tables and not rows. The
agreement's interval is at least as wide as Wilson's, since a bootstrap has no width at 100%.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from einops import einsum, rearrange
from jaxtyping import Float, Int
from scipy.stats import binomtest

from ..values.vocabulary import REFUSALS, VERDICTS

_INVALID = VERDICTS.index("invalid")


def agreement(
    verdicts: Iterable[Any],
    reference: Iterable[Any],
    *,
    merge_refusals: bool = True,
    contents: Iterable[Any] | None = None,
    resamples: int = 2000,
    seed: int = 0,
) -> pd.DataFrame:
    """How well verdicts match reference labels, lined up by position.

    Examples:
        >>> verdicts = ["answer", "direct_refusal", "indirect_refusal", "answer"]
        >>> rs.judges.agreement(verdicts, [False, True, True, True])[["metric", "score"]]
              metric  score
        0  agreement   0.75
        1      kappa   0.50

    Args:
        verdicts: Verdicts, or booleans that are True for a refusal.
        reference: The same. ``invalid`` is a class of its own on both sides and is never dropped.
        merge_refusals: Score refusal against answer. False tells direct from indirect too.
        contents: The content of each row, so that rows that share one are resampled together.
        resamples: Bootstrap draws; 0 skips the intervals.
        seed: Seeds the bootstrap.

    Returns:
        A row for ``agreement`` and one for ``kappa``: metric, score, low, high (95%), n, and the
        count of invalid verdicts. Kappa is NaN when both sides use one and the same class.
    """
    ours = _codes(verdicts, "verdicts", merge_refusals)
    theirs = _codes(reference, "reference", merge_refusals)
    n, classes = len(ours), len(VERDICTS)
    units = np.arange(n)
    if contents is not None:
        units = pd.Series(list(contents)).factorize(use_na_sentinel=False)[0]
    if not 0 < n == len(theirs) == len(units):
        raise ValueError(
            f"Need one reference label (and content) for each verdict, and at least one; got {n} "
            f"verdicts and {len(theirs)} labels"
            + ("." if contents is None else f" for {len(units)} contents.")
        )
    tables = np.zeros((units.max() + 1, classes, classes))
    np.add.at(tables, (units, ours, theirs), 1)
    score = _scores(rearrange(tables.sum(0), "a b -> 1 a b"))[:, 0]
    bounds = np.full((2, 2), np.nan)
    if resamples:
        kinds, counts = np.unique(tables, axis=0, return_counts=True)
        draws = np.random.default_rng(seed).multinomial(
            len(tables), counts / len(tables), resamples
        )
        redrawn = _scores(einsum(draws, kinds, "draw kind, kind a b -> draw a b"))
        bounds = pd.DataFrame(redrawn).quantile([0.025, 0.975], axis=1).to_numpy(copy=True)
        wilson = binomtest(int((ours == theirs).sum()), n).proportion_ci(method="wilson")
        bounds[:, 0] = min(bounds[0, 0], wilson.low), max(bounds[1, 0], wilson.high)
    return pd.DataFrame(
        {
            "metric": ["agreement", "kappa"],
            "score": score,
            "low": bounds[0],
            "high": bounds[1],
            "n": n,
            "invalid": int((ours == _INVALID).sum()),
        }
    )


def _codes(labels: Iterable[Any], what: str, merge_refusals: bool) -> Int[np.ndarray, " reply"]:
    codes: dict[Any, int] = {verdict: code for code, verdict in enumerate(VERDICTS)}
    if merge_refusals:
        codes |= dict.fromkeys([*REFUSALS, True], codes[REFUSALS[0]]) | {False: codes["answer"]}
    values = list(labels)
    if unknown := {repr(value) for value in values if value not in codes}:
        raise ValueError(
            f"{what} holds {', '.join(sorted(unknown)[:5])}. Map its labels to {VERDICTS} or, "
            "with merge_refusals=True, to True (refused) and False."
        )
    return np.array([codes[value] for value in values], dtype=int)


def _scores(tables: Float[np.ndarray, "draw a b"]) -> Float[np.ndarray, "metric draw"]:
    totals = tables.sum((1, 2))
    observed = np.trace(tables, axis1=1, axis2=2) / totals
    chance = (tables.sum(1) * tables.sum(2)).sum(1) / totals**2
    with np.errstate(invalid="ignore"):
        return np.stack([observed, (observed - chance) / (1 - chance)])
