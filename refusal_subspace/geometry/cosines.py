"""Cosines between directions, and between the contrasts that estimate them.

Two differences in means that subtract the same group share its noise, which pulls their cosine up;
their own noise pulls it down. `score` divides the crossed product (see `cells`) by the plain norms,
which removes the first effect. `ceiling` measures the second.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange
from scipy import special

from ..values import Activations, Direction, check_same_space
from ..values.errors import TooFewPrompts, expect
from ..values.space import Layers
from ..values.vocabulary import REFUSED_GROUPS
from .cells import Cells, Product
from .directions import cell_weights, paired_rows, refusal_contrasts
from .gram import cosine_of
from .inputs import (
    Columns,
    check_groups,
    each_layer,
    levels_within,
    membership,
    shared_layers,
    shared_units,
    table,
    vector_at,
)
from .resample import NAN, codes, fewest_contents, half_margin, halves, null_summary, shuffled
from .threads import one_thread_if_small

Pair = tuple[Activations, Activations]
COLUMNS = "score low high naive ceiling null null_high corrected corrected_low corrected_high"


def cosine(r: Direction, v: Direction, *, layers: Layers = None) -> pd.DataFrame:
    """The cosine between two directions, at each layer where both are defined.

    Examples:
        >>> r = rs.refusal_directions(acts)["harmful_refusal", "pooled"]
        >>> round(float(rs.cosine(r, r).score.min()), 3)
        1.0

    Directions carry no prompts, so there is no interval: `contrast_cosine` gives one.

    Returns:
        `layer`, `score`, and `null_high`: the 95th percentile for a uniformly random direction.
    """
    expect(r, Direction, "r")
    expect(v, Direction, "v")
    check_same_space(r, v)
    shape = (r.d_model - 1) / 2
    chance = 2 * special.betaincinv(shape, shape, 0.95) - 1
    records = (
        {"layer": at, "score": cosine_of(vector_at(r, at), vector_at(v, at)), "null_high": chance}
        for at in shared_layers(layers, r, v)
    )
    return table(records, "layer score null_high")


def layer_cosine(r: Direction, *, layers: Layers = None) -> pd.DataFrame:
    """The cosine between a direction at each layer and at the next layer where it is defined.

    Examples:
        >>> r = rs.refusal_directions(acts)["over_refusal", "pooled"]
        >>> len(rs.layer_cosine(r)) == len(r.defined) - 1
        True

    Returns:
        `layer`, `score` and `next_layer`.
    """
    expect(r, Direction, "r")
    records = (
        {"layer": at, "score": cosine_of(vector_at(r, at), vector_at(r, to)), "next_layer": to}
        for at, to in pairwise(sorted(shared_layers(layers, r)))
    )
    return table(records, "layer score next_layer")


@one_thread_if_small
def contrast_cosine(
    first: Pair,
    second: Pair,
    *,
    within: Columns = None,
    layers: Layers = None,
    resamples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """The cosine between two differences in means, free of the noise that they share.

    Examples:
        >>> over, harmful, answered = (
        ...     acts.where(group=group) for group in ("over_refusal", "harmful_refusal", "answered")
        ... )
        >>> cosines = rs.contrast_cosine((over, answered), (harmful, answered))
        >>> bool((cosines.ceiling <= 1).all())
        True

    Args:
        first: The groups `(a, b)` of `diff_in_means(a, b)`.
        second: The groups of the other difference. They may share prompts with `first`.
        within: Columns to hold fixed in both, as in `diff_in_means`.

    Returns:
        `layer`; `score`, `low` and `high`, with no content on both sides of the product; `naive`,
        the plain cosine; `ceiling`, the score to expect if the true directions were the same;
        `null` and `null_high` for shuffled labels; and `corrected` (`score / ceiling`),
        `corrected_low` and `corrected_high` for the cosine between the true directions.
    """
    for name, pair in (("first", first), ("second", second)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"`{name}` must be a pair of Activations, such as (refused, answered). "
                "For two Directions, use rs.cosine."
            )
    check_groups(2, "contrast_cosine", a=first[0], b=first[1], c=second[0], d=second[1])
    return table(_cosines(first, second, within, layers, resamples, seed), f"layer {COLUMNS}")


@one_thread_if_small
def task_cosines(
    acts: Activations, *, layers: Layers = None, resamples: int = 200, seed: int = 0
) -> pd.DataFrame:
    """`contrast_cosine` between each two tasks' directions, for both kinds of refusal.

    Examples:
        >>> list(rs.task_cosines(acts).columns[:5])
        ['layer', 'group', 'a', 'b', 'score']

    The directions are those of `refusal_directions`. A kind that under two tasks have is left out.
    """
    check_groups(2, "task_cosines", acts=acts)
    acts.column("task")
    tasks: dict[str, list[tuple[str, Pair, Columns]]] = {group: [] for group in REFUSED_GROUPS}
    for (group, task), refused, answered, within in refusal_contrasts(acts):
        if task != "pooled":
            tasks[group].append((task, (refused, answered), within))
    if max(map(len, tasks.values())) < 2:
        found = {group: [task for task, *_ in entries] for group, entries in tasks.items()}
        raise TooFewPrompts(
            "task_cosines needs 2 tasks that each have 2 refused and 2 answered prompts in shared "
            f"wordings, and found {found}."
        )
    records = []
    for group, entries in tasks.items():
        for (a, first, within), (b, second, _) in combinations(entries, 2):
            with suppress(TooFewPrompts):
                by_layer = _cosines(first, second, within, layers, resamples, seed)
                records += [{"group": group, "a": a, "b": b} | record for record in by_layer]
    return table(records, f"layer group a b {COLUMNS}")


def _cosines(
    first: Pair, second: Pair, within: Columns, layers: Layers, resamples: int, seed: int
) -> Iterator[dict[str, Any]]:
    groups = (*first, *second)
    used = np.concatenate([paired_rows(*pair, within) for pair in (first, second)])
    group, units = membership(*groups)[used], shared_units(*groups)[used]
    side, contrast = group % 2, group // 2
    level = codes(2 * levels_within(within, *groups)[used] + contrast)

    # A group that both contrasts use is one stratum when contents are halved.
    held = [units[group == index].tobytes() for index in range(len(groups))]
    masks = halves(np.array([held.index(own) for own in held])[group], units, resamples, seed)
    nulls = np.empty((resamples, len(side)), dtype=int)
    for index in range(level.max() + 1):
        rows = level == index
        nulls[:, rows] = shuffled(side[rows], units[rows], resamples, seed + index)
    cells = Cells(np.vstack([side, np.where(masks, side, -1), nulls]), units, level)
    if not cells.crossed_pairs[0].trace():
        raise TooFewPrompts(
            "Separating a cosine from its noise needs a group with 2 contents, and each has 1."
        )
    halved, contents = slice(1, 1 + len(masks)), fewest_contents(group, units)

    counts = rearrange(cells.counts, "r (level side) -> r level side", side=2)
    weights = []
    for which in (0, 1):
        own = np.isin(np.arange(level.max() + 1), level[contrast == which])
        weight = rearrange(cell_weights(counts * own[:, None]), "r level side -> r (level side)")
        weights.append(np.where(weight.any(-1, keepdims=True), weight, np.nan))
    u, v = weights
    for layer, x in each_layer(layers, *groups):
        between = cells.separations(x[used])
        uv, uu, vv = between.product(u, v), between.product(u, u), between.product(v, v)
        if min(uu.plain[0], vv.plain[0]) > 0:
            yield {"layer": layer} | _summary(uv, uu, vv, halved, contents)


def _summary(
    uv: Product, uu: Product, vv: Product, halved: slice, contents: int
) -> dict[str, float]:
    def interval(u: float, v: float, u_draws: np.ndarray, v_draws: np.ndarray) -> list[float]:
        if not (u > 0 and v > 0):
            return [NAN] * 3
        score = uv.crossed[0] / np.sqrt(u * v)
        # Linearised about the whole sample, as a half's own cosine is shrunk by its extra noise.
        draws = uv.crossed / np.sqrt(u * v) - score * (u_draws / u + v_draws / v) / 2
        margin = half_margin(draws[halved], contents)
        return list((np.clip(score, -1, 1) + np.array([0, -margin, margin])).clip(-1, 1))

    values = interval(uu.plain[0], vv.plain[0], uu.doubled, vv.doubled)
    values += interval(uu.crossed[0], vv.crossed[0], uu.crossed, vv.crossed)
    names = ("score", "low", "high", "corrected", "corrected_low", "corrected_high")
    norms = np.sqrt((uu.plain * vv.plain).clip(1e-30))
    reliability = np.clip([uu.crossed[0] / uu.plain[0], vv.crossed[0] / vv.plain[0]], 0, 1)
    return (
        dict(zip(names, values, strict=True))
        | {"naive": uv.plain[0] / norms[0], "ceiling": np.sqrt(reliability.prod())}
        | null_summary((uv.crossed / norms)[halved.stop :].clip(-1, 1))
    )
