"""Directions from labels: differences in means, pooled or within the levels of a column.

Within levels, each level's difference is weighted by `n_a n_b / (n_a + n_b)`, the inverse of its
variance. That is the least-squares effect of the group with a fixed effect for each level.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float

from ..values import Activations, Direction
from ..values.errors import TooFewPrompts, expect
from ..values.space import Layers
from ..values.vocabulary import REFUSED_GROUPS
from .gram import blocks, is_constant
from .inputs import Columns, check_groups, levels_within, membership, numbered, read, shared_layers
from .threads import one_thread_if_small


@one_thread_if_small
def diff_in_means(
    a: Activations, b: Activations, *, within: Columns = None, layers: Layers = None
) -> Direction:
    """The mean of `a` minus the mean of `b`, at every layer.

    Examples:
        >>> r = rs.diff_in_means(acts.where(group="harmful_refusal"), acts.where(group="answered"))
        >>> round(float(r[2].vector.norm()), 3)
        1.0

    Args:
        a: The group that the direction points to, such as refused prompts.
        b: The group that it points away from.
        within: A column, or several, to hold fixed. `"wording"` contrasts inside each wording that
            has both groups and then averages, so that the result is not a wording direction.
        layers: The layers to fit. By default, all.
    """
    check_groups(2, "diff_in_means", a=a, b=b)
    paired_rows(a, b, within)
    side, level = membership(a, b), levels_within(within, a, b)
    counts = np.bincount(2 * level + side, minlength=2 * (level.max() + 1)).reshape(-1, 2)
    weight = (cell_weights(counts) / counts.clip(1))[level, side].astype(np.float32)
    picked, raw = shared_layers(layers, a, b), {}
    for layer in picked:
        first, second = read(layer, a), read(layer, b)
        if all(map(is_constant, (first, second, np.stack([first[0], second[0]])))):
            continue
        # The weights sum to zero, so any one prompt can be subtracted to shed the shared mean.
        raw[layer] = np.zeros(a.d_model)
        for x, own in ((first, weight[side == 0]), (second, weight[side == 1])):
            for block, part in zip(blocks(x), blocks(own), strict=True):
                raw[layer] += part @ (block - first[0])
    return as_direction(raw, a, picked, "diff_in_means")


def refusal_directions(
    acts: Activations, *, layers: Layers = None
) -> dict[tuple[str, str], Direction]:
    """Harmful refusal and over-refusal against answered prompts, pooled and for each task.

    Examples:
        >>> directions = rs.refusal_directions(acts)
        >>> ("over_refusal", "pooled") in directions
        True

    Keys are `(group, task)`, with `"pooled"` for all tasks together. A task's direction contrasts
    within each wording. A pair with under 2 prompts on either side is left out.
    """
    expect(acts, Activations, "acts")
    return {
        key: diff_in_means(refused, answered, within=within, layers=layers)
        for key, refused, answered, within in refusal_contrasts(acts)
    }


def random_direction(like: Direction, seed: int = 0) -> Direction:
    """A uniformly random direction at each layer, with the raw norms of `like`.

    Examples:
        >>> r = rs.refusal_directions(acts)["harmful_refusal", "pooled"]
        >>> bool(torch.allclose(rs.random_direction(r).norms, r.norms))
        True

    A layer's vector depends only on the seed and the layer's number.
    """
    expect(like, Direction, "like")
    raw = {
        layer: random_vectors(1, like.d_model, seed, layer)[0] * like[layer].norm
        for layer in like.defined
    }
    return as_direction(raw, like, like.layers, "random")


def random_vectors(
    count: int, width: int, seed: int, layer: int
) -> Float[np.ndarray, "count d_model"]:
    vectors = np.random.default_rng([seed, layer, width]).standard_normal((count, width), "float32")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def refusal_contrasts(
    acts: Activations,
) -> Iterator[tuple[tuple[str, str], Activations, Activations, Columns]]:
    """Each (group, task) with enough prompts, its two sides, and the column to hold fixed."""
    group = np.asarray(acts.column("group"))
    scopes: list[tuple[str, np.ndarray, Columns]] = [("pooled", np.ones(len(acts), bool), None)]
    if "task" in acts.rows:
        task, names = numbered(acts, "task")
        wording = "wording" if "wording" in acts.rows else None
        scopes += [(name, task == index, wording) for index, name in enumerate(names)]
    for refusal in REFUSED_GROUPS:
        for name, scope, within in scopes:
            a, b = (acts.take(scope & (group == side)) for side in (refusal, "answered"))
            try:
                paired_rows(a, b, within)
            except TooFewPrompts:
                continue
            yield (refusal, name), a, b, within


def paired_rows(a: Activations, b: Activations, within: Columns) -> Bool[np.ndarray, " row"]:
    """Which stacked rows lie in a level that holds both groups. Each group must have 2."""
    side, level = membership(a, b), levels_within(within, a, b)
    paired = np.isin(level, np.intersect1d(level[side == 0], level[side == 1]))
    if (counts := np.bincount(side[paired], minlength=2)).min() < 2:
        raise TooFewPrompts(
            f"Levels of {within!r} that hold both groups have {counts[0]} prompts of "
            f"{a.label or 'a'} and {counts[1]} of {b.label or 'b'}, and each needs 2. "
            "Pass within=None to pool the levels."
        )
    return paired


def cell_weights(counts: np.ndarray) -> Float[np.ndarray, "*batch level 2"]:
    """The weight of each cell's mean in the contrast: all zero if no level has both sides."""
    precision = counts.prod(-1, keepdims=True) / counts.sum(-1, keepdims=True).clip(1)
    return precision / precision.sum(-2, keepdims=True).clip(1e-9) * np.array([1, -1])


def as_direction(
    raw: dict[int, np.ndarray],
    like: Activations | Direction,
    layers: Sequence[int],
    name: str,
    coordinates: torch.Tensor | None = None,
) -> Direction:
    """A Direction over `layers`, undefined wherever `raw` has no vector."""
    vectors = np.stack([raw.get(layer, np.zeros(like.d_model)) for layer in layers])
    return Direction.from_raw(vectors, like=like, layers=layers, name=name, coordinates=coordinates)
