"""Directions found without labels, and signs that they may have missed.

An extractor is any callable from Activations to a Direction. The two here read only the values.
Their raw norm is twice the standard deviation of the projections: for two equal, tight clusters,
the length of the difference in means.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float

from ..values import Activations, Direction, check_same_space
from ..values.errors import TooFewPrompts, expect
from ..values.space import Layers
from .directions import as_direction
from .gram import centred, check_size, cosine_of, gram, principal_axes, sign_of, squared_distances
from .inputs import check_groups, each_layer, in_memory, one_layer, shared_layers, table, vector_at
from .isomap import distinct, first_coordinate, geodesics
from .projection import project
from .resample import band, halves
from .threads import one_thread_if_small

Extractor = Callable[[Activations], Direction]


@one_thread_if_small
def pca_direction(
    acts: Activations, *, reference: Direction | None = None, layers: Layers = None
) -> Direction:
    """The first principal component of each layer.

    Examples:
        >>> direct = acts.where(task="direct")
        >>> r = rs.diff_in_means(direct.where(refused=True), direct.where(refused=False))
        >>> bool(rs.cosine(rs.pca_direction(direct, reference=r), r).score.min() > 0.9)
        True

    Args:
        acts: A mixture of prompts, such as harmful and harmless ones.
        reference: A direction to agree with in sign; one of a single layer serves every layer.
            Without it the largest entry is positive, which may point away from refusal.
        layers: The layers to fit. By default, all.
    """
    check_groups(2, "pca_direction", acts=acts)
    raw = {}
    for layer, x in each_layer(layers, acts):
        (scatter,), (axis,) = principal_axes(x, 1, centre=True)
        raw[layer] = axis * _sign(axis, reference, acts, layer) * 2 * np.sqrt(scatter / len(x))
    return as_direction(raw, acts, shared_layers(layers, acts), "pca")


@one_thread_if_small
def isomap_direction(
    acts: Activations,
    *,
    neighbours: int | None = None,
    radius: float | None = None,
    reference: Direction | None = None,
    layers: Layers = None,
) -> Direction:
    """The direction along which each layer covaries with its first Isomap coordinate.

    Examples:
        >>> r = rs.isomap_direction(acts.where(task="direct"), neighbours=8)
        >>> tuple(r.coordinates.shape)
        (4, 48)

    `.coordinates` holds each prompt's coordinate. Memory is quadratic in the number of prompts.

    Args:
        acts: A mixture of prompts, such as harmful and harmless ones.
        neighbours: How many nearest prompts each is joined to. By default, 10.
        radius: Instead, join all prompts within this distance.
        reference: As in `pca_direction`.
        layers: The layers to fit. By default, all.
    """
    check_groups(3, "isomap_direction", acts=acts)
    check_size(len(acts), "Isomap")
    picked = shared_layers(layers, acts)
    raw, coordinates = {}, np.zeros((len(picked), len(acts)), dtype=np.float32)
    for layer, x in each_layer(picked, acts):
        first, copy_of = distinct(x)
        x = centred(x)
        copies = len(first) < len(x)
        paths = geodesics(squared_distances(gram(x[first] if copies else x)), neighbours, radius)
        paths **= 2
        coordinate = first_coordinate(paths[copy_of].take(copy_of, axis=1) if copies else paths)
        axis = coordinate @ x
        axis /= np.linalg.norm(axis)
        sign = _sign(axis, reference, acts, layer)
        raw[layer] = sign * axis * 2 * (x @ axis).std()
        coordinates[picked.index(layer)] = sign * coordinate
    return as_direction(raw, acts, picked, "isomap", torch.from_numpy(coordinates))


@one_thread_if_small
def isomap_agreement(
    acts: Activations,
    direction: Direction,
    layer: int,
    *,
    neighbours: int | None = None,
    radius: float | None = None,
) -> pd.DataFrame:
    """Each prompt's Isomap coordinate beside its projection onto a direction.

    Examples:
        >>> direct = acts.where(task="direct")
        >>> bool(rs.isomap_agreement(direct, rs.pca_direction(direct), 2).pearson[0] > 0.9)
        True

    Returns:
        The columns of `acts.rows`, `layer`, `coordinate` (oriented by `direction`), `projection`,
        and their correlation `pearson`.
    """
    check_groups(3, "isomap_agreement", acts=acts)
    expect(direction, Direction, "direction")
    one_layer(layer, acts)
    projection = project(acts, direction[layer])["score"].to_numpy()
    fitted = isomap_direction(
        acts, neighbours=neighbours, radius=radius, reference=direction, layers=layer
    )
    coordinate = np.asarray(fitted.coordinates, dtype=float)[0]
    pearson = np.corrcoef(coordinate, projection)[0, 1]
    return acts.rows.assign(
        layer=layer, coordinate=coordinate, projection=projection, pearson=pearson
    )


@one_thread_if_small
def recovery_diagnostics(
    acts: Activations,
    extractor: Extractor = pca_direction,
    *,
    layers: Layers = None,
    resamples: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Label-free signs of whether one direction stands out, by layer.

    Examples:
        >>> signs = rs.recovery_diagnostics(acts.where(task="direct"))
        >>> bool(signs.eigengap.min() > 0.5 and signs.score.min() > 0.8)
        True

    Low values warn that the direction is an accident of the sample. High ones do not show that it
    is refusal.

    Returns:
        `layer`; `eigengap`, one minus the second eigenvalue over the first; and `score`, the mean
        absolute cosine between directions from disjoint halves of the contents. `low` and `high`
        span the middle 95% of the `resamples` splits.
    """
    check_groups(4, "recovery_diagnostics", acts=acts)
    units = acts.units()
    if units.max() < 3:
        raise TooFewPrompts(f"recovery_diagnostics needs 4 contents, and has {units.max() + 1}.")
    masks = halves(np.zeros_like(units), units, 2 * resamples, seed)
    records = []
    for layer, x in each_layer(layers, acts):
        variances, one = principal_axes(x, 2, centre=True)[0], in_memory(x, layer, acts)
        cosines = [
            abs(cosine_of(*(extract(extractor, one.take(half), layer) for half in split)))
            for split in rearrange(masks, "(split half) row -> split half row", half=2)
        ]
        gap = 1 - variances[1:].clip(0).sum() / variances[0]
        records.append({"layer": layer, "eigengap": gap} | band(np.array(cosines)))
    return table(records, "layer eigengap score low high")


def extract(extractor: Extractor, acts: Activations, layer: int) -> Float[np.ndarray, " d_model"]:
    """An extractor's unit vector at one layer."""
    direction = extractor(acts)
    expect(direction, Direction, "An extractor's result")
    return vector_at(direction, layer)


def _sign(axis: np.ndarray, reference: Direction | None, acts: Activations, layer: int) -> float:
    if reference is None:
        return sign_of(axis)
    expect(reference, Direction, "reference")
    check_same_space(acts, reference)
    at = reference.layer if len(reference.layers) == 1 else layer
    return 1.0 if axis @ vector_at(reference, at) >= 0 else -1.0
