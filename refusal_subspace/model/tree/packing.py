"""Lay prompts out as a prefix tree: each distinct prefix token is computed once.

Jobs are sorted by (edit, token) at each position, so a job shares with the rest exactly what it
shares with the job before it. Every node of the tree then serves one run of sorted jobs,
``first <= job <= last``, and a token may attend to a node if its job is in that run and the node
comes no later. Nothing here knows a model.

Below layer ``l``, a branch equals any other with the same prompt, if neither is edited until then.
That *stand-in* runs for it, and its own nodes join the pass at ``l``. Nodes are ordered by that
layer, so the live ones are a prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from ..jobs import Job, sort_jobs


@dataclass(frozen=True)
class Tree:
    """A packed batch. Jobs are numbered as they were given; ``rank`` is their sorted place."""

    token: Int[np.ndarray, " node"]
    position: Int[np.ndarray, " node"]
    edit: Int[np.ndarray, " node"]
    first: Int[np.ndarray, " node"]
    last: Int[np.ndarray, " node"]
    start: Int[np.ndarray, " node"]
    stand_in: Int[np.ndarray, " node"]
    paths: list[Int[np.ndarray, " pos"]]
    order: Int[np.ndarray, " job"]
    rank: Int[np.ndarray, " job"]
    shared: Int[np.ndarray, " job"]


def _grow(jobs: Sequence[Job]) -> Tree:
    """The tree in which every node starts at layer 0."""
    order, shared = sort_jobs(jobs)
    ranked = [(jobs[j], keep) for j, keep in zip(order.tolist(), shared.tolist(), strict=True)]
    token = np.concatenate([job.tokens[keep:] for job, keep in ranked])
    edit = np.concatenate([job.edits[keep : len(job.tokens)] for job, keep in ranked])
    lengths = np.array([len(job.tokens) for job, _ in ranked])
    ranks, nodes, ends = np.arange(len(jobs)), np.arange(len(token)), (lengths - shared).cumsum()
    first, path, paths = ranks.repeat(lengths - shared), nodes[:0], []
    for keep, (begin, end) in zip(shared.tolist(), pairwise([0, *ends.tolist()]), strict=True):
        paths.append(path := np.concatenate([path[:keep], nodes[begin:end]]))
    last = first.copy()
    np.maximum.at(last, np.concatenate(paths), ranks.repeat(lengths))
    position, rank = nodes + (lengths - ends)[first], np.argsort(order)
    paths = [paths[r] for r in rank.tolist()]
    return Tree(token, position, edit, first, last, 0 * nodes, nodes, paths, order, rank, shared)


def _delayed(tree: Tree, stand_ins: Sequence[int], first_layers: Int[np.ndarray, " edit"]) -> Tree:
    """Start each node at the first layer that is edited on the way to it or to its stand-in."""
    ours, theirs = np.concatenate(tree.paths), np.concatenate([tree.paths[j] for j in stand_ins])
    edited = np.minimum(first_layers[tree.edit[ours]], first_layers[tree.edit[theirs]])
    # Each path is lowered below the one before, so that the running minimum starts afresh.
    drop = (tree.position[ours] == 0).cumsum() * (first_layers[0] + 1)
    stand_in, start = tree.stand_in.copy(), tree.start.copy()
    stand_in[ours], start[ours] = theirs, np.minimum.accumulate(edited - drop) + drop
    start[theirs] = 0
    by_start = np.argsort(start, kind="stable")
    moved = np.argsort(by_start)
    return replace(
        tree,
        token=tree.token[by_start],
        position=tree.position[by_start],
        edit=tree.edit[by_start],
        first=tree.first[by_start],
        last=tree.last[by_start],
        start=start[by_start],
        stand_in=moved[stand_in[by_start]],
        paths=[moved[path] for path in tree.paths],
    )


def pack(jobs: Sequence[Job], first_layers: Int[np.ndarray, " edit"]) -> Tree:
    """Build the tree. Of the jobs with one prompt, the one edited latest stands in for the rest."""
    tree, prompts = _grow(jobs), [job.tokens.tobytes() for job in jobs]
    if not tree.edit.any() or len(set(prompts)) == len(jobs):
        return tree
    offsets = np.cumsum([0, *map(len, tree.paths[:-1])])
    edited = np.minimum.reduceat(first_layers[tree.edit[np.concatenate(tree.paths)]], offsets)
    latest = {prompts[j]: j for j in np.argsort(edited, kind="stable").tolist()}
    return _delayed(tree, [latest[prompt] for prompt in prompts], first_layers)


@dataclass
class Lane:
    """A few neighbouring jobs that attend together, so that attention never costs the whole row.

    Attributes:
        nodes: Every node that the lane's jobs see.
        inherited: How many of them, at the front, an earlier lane computes.
        slots: The slots needed once every reply is complete.
    """

    jobs: list[int]
    nodes: list[int]
    inherited: int
    slots: int


def lanes(tree: Tree, reply_slots: int, width: int) -> Iterator[Lane]:
    """Cut the sorted jobs into lanes that hold about ``width`` slots beyond what they share."""
    lane = None
    for j, shared in zip(tree.order.tolist(), tree.shared.tolist(), strict=True):
        path = tree.paths[j]
        adds = len(path) - shared + reply_slots
        if lane is None or (adds and lane.slots + adds > shared + max(width, shared)):
            if lane is not None:
                yield lane
            lane = Lane([], path[:shared].tolist(), shared, shared)
        lane.jobs.append(j)
        lane.nodes += path[shared:].tolist()
        lane.slots += adds
    if lane is not None:
        yield lane
