"""Isomap's first coordinate, from a matrix of squared distances.

Join each prompt to its neighbours, measure shortest paths, and apply classical scaling. Refused and
answered prompts often form separate components. Each two components are then joined by their
shortest edge, as in scikit-learn, so a path between clusters keeps its true length.
"""

from itertools import combinations_with_replacement

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from ..values.errors import TooFewPrompts
from .gram import BLOCK, double_centred, row_codes, top_eigen

NEIGHBOURS = 10


def distinct(x: Float[np.ndarray, "row d_model"]) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each distinct row, and which of those each row equals.

    Copies would use up each other's neighbours, so the graph holds each row once.
    """
    return np.unique(row_codes(x), return_index=True, return_inverse=True)[1:]


def geodesics(
    squared: Float[np.ndarray, "row row"], neighbours: int | None, radius: float | None
) -> Float[np.ndarray, "row row"]:
    """Shortest-path distances in the graph of nearest neighbours, or of those within a radius."""
    lengths = np.sqrt(squared)
    edges = _edges(lengths, neighbours, radius)
    count, component = connected_components(csr_array(edges))
    for index in range(count - 1):
        inside = np.flatnonzero(component == index)
        order = np.lexsort((lengths[inside].min(0), component))
        ends = order[np.searchsorted(component[order], np.arange(index + 1, count))]
        starts = inside[lengths[np.ix_(inside, ends)].argmin(0)]
        edges[starts, ends] = edges[ends, starts] = True
    return _shortest_paths(lengths, edges)


def first_coordinate(squared: Float[np.ndarray, "row row"]) -> Float[np.ndarray, " row"]:
    """Classical scaling: the points on a line that best keep the given squared distances."""
    (value,), (vector,) = top_eigen(double_centred(squared / -2), 1)
    return vector * np.sqrt(value)


def _edges(
    lengths: Float[np.ndarray, "row row"], neighbours: int | None, radius: float | None
) -> Bool[np.ndarray, "row row"]:
    rows = len(lengths)
    if radius is not None:
        if neighbours is not None:
            raise ValueError("Pass `neighbours` or `radius`, not both.")
        edges = lengths <= radius
        if np.median(edges.sum(1)) < 2:
            nearest = np.median(np.partition(lengths, 1)[:, 1])
            raise ValueError(
                f"radius={radius} leaves most prompts with no neighbour: the median distance to "
                f"the nearest is {nearest:.3g}. Scale differs by layer, so prefer `neighbours`."
            )
        return edges
    k = NEIGHBOURS if neighbours is None else neighbours
    if k < 1:
        raise ValueError(f"neighbours must be 1 or more, not {k}.")
    if rows <= k:
        raise TooFewPrompts(
            f"Isomap with {k} neighbours needs {k + 1} distinct prompts, and has {rows}. "
            "Lower `neighbours`."
        )
    # A prompt is among its own k + 1 nearest.
    edges = lengths <= np.partition(lengths, k)[:, k, None]
    return edges | edges.T


def _shortest_paths(
    lengths: Float[np.ndarray, "row row"], edges: Bool[np.ndarray, "row row"]
) -> Float[np.ndarray, "row row"]:
    """Bellman-Ford for all targets at once: a node's row is the best of its neighbours' rows.

    Neighbour graphs settle in a few sweeps to and fro, several times sooner than Dijkstra's
    algorithm run from each node.
    """
    graph = csr_array(edges)
    around = np.split(graph.indices, graph.indptr[1:-1])
    steps = [lengths[node, near, None] for node, near in enumerate(around)]
    order = breadth_first_order(graph, 0, return_predecessors=False)
    paths = np.where(edges, lengths, np.inf)
    before = np.empty_like(paths)
    while True:
        # A path summed from its two ends can differ in the last digit, which is no improvement.
        np.multiply(paths, 1 - 1e-6, out=before)
        order = order[::-1]
        for node in order.tolist():
            routes = paths.take(around[node], axis=0)
            routes += steps[node]
            np.minimum.reduce(routes, out=paths[node])
        _symmetrise(paths)
        if (before <= paths).all():
            return paths


def _symmetrise(paths: Float[np.ndarray, "row row"]) -> None:
    """Keep the shorter of each path's two directions, in tiles that fit the processor's cache."""
    spans = [slice(at, at + BLOCK) for at in range(0, len(paths), BLOCK)]
    for a, b in combinations_with_replacement(spans, 2):
        paths[b, a] = np.minimum(paths[a, b], paths[b, a].T, out=paths[a, b]).T
