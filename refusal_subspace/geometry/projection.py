"""Projections of prompts onto a direction, and the gap between two groups' projections.

A direction fitted to the prompts that it then scores separates even noise. So by default the gap
is cross-fitted: each of five folds of contents is scored on the other four's difference in means.
"""

import numpy as np
import pandas as pd
from einops import einsum
from jaxtyping import Bool, Float, Int

from ..values import Activations, Direction, check_same_space
from ..values.errors import TooFewPrompts, expect, require
from ..values.space import Layers
from .directions import cell_weights
from .gram import blocks, centred, check_size, gram, is_constant
from .inputs import (
    check_groups,
    each_layer,
    membership,
    read,
    shared_layers,
    shared_units,
    stack,
    table,
    vector_at,
)
from .resample import content_folds, fewest_contents, half_margin, labellings, null_summary
from .threads import one_thread_if_small

FOLDS = 5


@one_thread_if_small
def project(acts: Activations, direction: Direction, *, layers: Layers = None) -> pd.DataFrame:
    """Each prompt's dot product with the unit direction, at each layer where that is defined.

    Examples:
        >>> r = rs.refusal_directions(acts)["harmful_refusal", "pooled"]
        >>> len(rs.project(acts, r[2])) == len(acts)
        True

    Returns:
        The columns of `acts.rows`, then `layer` and `score`.
    """
    check_groups(1, "project", acts=acts)
    scored = [
        acts.rows.assign(
            layer=layer, score=projections(read(layer, acts), vector_at(direction, layer))
        )
        for layer in direction_layers(direction, layers, acts)
    ]
    return stack(
        scored, [*acts.rows.columns.difference(["layer", "score"], False), "layer", "score"]
    )


@one_thread_if_small
def projection_gap(
    a: Activations,
    b: Activations,
    direction: Direction | None = None,
    *,
    layers: Layers = None,
    resamples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """How far `a` projects beyond `b`, by layer.

    Examples:
        >>> harmful, answered = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> gap = rs.projection_gap(harmful, answered)
        >>> bool(gap.score.iloc[-1] > gap.null_high.iloc[-1])
        True

    Args:
        a: The group expected to project higher.
        b: The other group.
        direction: A direction fitted on other prompts. Without one, the difference in means is
            cross-fitted by content, which is quadratic in the number of prompts.

    Returns:
        `layer`; `gap`, `gap_low` and `gap_high` in the units of the activations; `score`, `low` and
        `high` in pooled standard deviations; `null` and `null_high` for shuffled labels.
    """
    check_groups(2, "projection_gap", a=a, b=b)
    side, units = membership(a, b), shared_units(a, b)
    contents = fewest_contents(side, units)
    sides, halved = labellings(side, units, resamples, seed)
    if direction is None:
        check_size(len(side), "Cross-fitting")
        if contents < 3:
            raise TooFewPrompts(
                f"Cross-fitting needs 3 contents on each side, and the smaller of "
                f"{a.label or 'a'} and {b.label or 'b'} has {contents}. Pass a direction."
            )
        held = content_folds(side, units, FOLDS, seed) == np.arange(FOLDS)[:, None]
        gaps = (
            (layer, _cross_fitted(gram(centred(x)), sides, held, halved))
            for layer, x in each_layer(layers, a, b)
        )
    else:
        gaps = (
            (layer, _gaps([projections(x, vector_at(direction, layer))], [sides]))
            for layer in direction_layers(direction, layers, a, b)
            if not is_constant(x := read(layer, a, b))
        )
    records = []
    for layer, (gap, score) in gaps:
        gap_margin, margin = (half_margin(draws[halved], contents) for draws in (gap, score))
        records.append(
            {"layer": layer, "gap": gap[0], "score": score[0]}
            | {"gap_low": gap[0] - gap_margin, "gap_high": gap[0] + gap_margin}
            | {"low": score[0] - margin, "high": score[0] + margin}
            | null_summary(score[halved.stop :])
        )
    return table(records, "layer gap gap_low gap_high score low high null null_high")


def pick_layer(a: Activations, b: Activations, n_layers: int | None = None) -> int:
    """The layer with the widest standardised projection gap in the first 80% of the depth.

    Examples:
        >>> rs.pick_layer(acts.where(group="harmful_refusal"), acts.where(group="answered")) < 3
        True

    It needs no model, so it is a quick stand-in for `select_direction`. Give `n_layers` if the
    model's last layer was not captured.
    """
    check_groups(2, "pick_layer", a=a, b=b)
    end = max(2, int(0.8 * (n_layers or max(a.layers) + 1)))
    early = [layer for layer in shared_layers(None, a, b) if layer < end]
    scores = projection_gap(a, b, layers=early, resamples=0).set_index("layer")["score"].dropna()
    require(len(scores), 1, "layer with a projection gap", "Picking a layer")
    return int(scores.idxmax())


def direction_layers(direction: Direction, layers: Layers, *groups: Activations) -> list[int]:
    expect(direction, Direction, "direction")
    check_same_space(groups[0], direction)
    return shared_layers(layers, *groups, direction)


def projections(x: np.ndarray, vector: np.ndarray) -> Float[np.ndarray, " row"]:
    offsets = np.concatenate([(block - x[0]) @ vector for block in blocks(x)], dtype=float)
    return offsets + x[0].astype(float) @ vector


def _gaps(scores: list[np.ndarray], sides: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each resample's raw and standardised gap, from the scores and sides (-1: absent) by fold."""
    counts, means, squares = [], [], np.zeros(len(sides[0]))
    for score, side in zip(scores, sides, strict=True):
        member = side[:, None] == np.arange(2)[:, None]
        score = np.broadcast_to(score.astype(float), side.shape)
        counts.append(member.sum(-1))
        means.append(einsum(member, score, "r side row, r row -> r side") / counts[-1].clip(1))
        squares += einsum(member, score**2, "r side row, r row -> r")
        squares -= (counts[-1] * means[-1] ** 2).sum(-1)
    count = np.stack(counts, axis=1)
    weight = cell_weights(count)
    gap = (weight * np.stack(means, axis=1)).sum((1, 2))
    gap[~weight.any(axis=(1, 2))] = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        return gap, gap / np.sqrt(squares.clip(0) / (count - 1).clip(0).sum((1, 2)))


def _cross_fitted(
    products: Float[np.ndarray, "row row"],
    sides: Int[np.ndarray, "resample row"],
    held: Bool[np.ndarray, "fold row"],
    halved: slice,
) -> tuple[np.ndarray, np.ndarray]:
    scores, tested, squared = [], [], []
    for test in held:
        train = [(sides == side) & ~test for side in (0, 1)]
        first, second = (rows / np.float32(rows.sum(-1, keepdims=True).clip(1)) for rows in train)
        weight = first - second
        along = weight @ products
        squared.append(einsum(along, weight, "r row, r row -> r").clip(1e-30))
        scores.append(along[:, test] / np.sqrt(squared[-1])[:, None])
        fitted = train[0].any(-1) & train[1].any(-1)
        tested.append(np.where(fitted[:, None], sides[:, test], -1))
    gap, score = _gaps(scores, tested)
    # Half the contents put twice the noise into the direction's squared norm, which would shrink
    # their gaps and so the interval. Rescale them to the norm that the whole sample would give.
    signal = (gap / np.sqrt(np.mean(squared, axis=0))).clip(0, 1)
    for draws in (gap, score):
        draws[halved] *= np.sqrt(2 / (1 + signal[halved]))
    return gap, score
