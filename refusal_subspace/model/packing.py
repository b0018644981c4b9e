"""Lay prompts out as a prefix tree: each distinct prefix token is computed once.

Jobs are sorted by (edit, token) at each position, so a job shares with the rest exactly what it
shares with the job before it. Every node of the tree then serves one run of sorted jobs,
``first <= job <= last``, and a token may attend to a node if its job is in that run and the node
comes no later. Nothing here knows a model.

Below layer ``l``, a branch equals any *twin* with the same prompt, if neither is edited until then.
Its nodes join the pass at ``l``; nodes are ordered by that layer, so the live ones are a prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

import numpy as np
from jaxtyping import Int

from ..values.edits import Step, at_positions


@dataclass(frozen=True, eq=False)
class Job:
    """One prompt under one edit.

    Attributes:
        edits: For each position, reply included, an index into ``EditTable.steps``.
        key: Eight bytes for each position. Two jobs share a position if their keys agree up to it.
    """

    tokens: Int[np.ndarray, " pos"]
    edits: Int[np.ndarray, " pos_and_reply"]
    key: bytes


class EditTable:
    """Numbers each distinct set of steps that acts on some token. Number 0 is no edit.

    Attributes:
        pure_replies: Whether every step that acts on a reply is pure.
    """

    def __init__(self, new_tokens: int = 0) -> None:
        self.steps: list[tuple[Step, ...]] = [()]
        self._numbers: dict[tuple[Step, ...], int] = {(): 0}
        self._known: dict[tuple[tuple[Step, ...], int], tuple[np.ndarray, np.ndarray]] = {}
        self._new_tokens = new_tokens
        self.pure_replies = True
        self._own_branch = count(2**30)

    def job(self, tokens: Int[np.ndarray, " pos"], steps: tuple[Step, ...]) -> Job:
        """Work out which steps act at each position."""
        n = len(tokens)
        if (steps, n) not in self._known:
            position = np.arange(n + self._new_tokens)
            edits, own = np.zeros_like(position), np.zeros(n, dtype=bool)
            for step in steps:
                picked = at_positions(step.positions, position, n)
                own |= picked[:n] & step.by_job
                self.pure_replies &= step.pure or not picked[n:].any()
                for number in set(edits[picked].tolist()):
                    edits[picked & (edits == number)] = self._number((*self.steps[number], step))
            self._known[steps, n] = edits, own
        edits, own = self._known[steps, n]
        branches = np.where(own, next(self._own_branch), edits[:n])
        return Job(tokens, edits, (tokens + (branches << 32)).astype(">i8").tobytes())

    def _number(self, steps: tuple[Step, ...]) -> int:
        if steps not in self._numbers:
            self._numbers[steps] = len(self.steps)
            self.steps.append(steps)
        return self._numbers[steps]

    def first_layers(self, n_layers: int) -> Int[np.ndarray, " edit"]:
        """The first layer that each set of steps touches."""
        return np.array(
            [min((min(s.layers or (0,)) for s in steps), default=n_layers) for steps in self.steps]
        )


def _in_common(a: bytes, b: bytes) -> int:
    n = min(len(a), len(b))
    differences = int.from_bytes(a[:n], "big") ^ int.from_bytes(b[:n], "big")
    return (8 * n - differences.bit_length()) // 64


def sort_jobs(jobs: Sequence[Job]) -> tuple[Int[np.ndarray, " job"], Int[np.ndarray, " job"]]:
    """The jobs in tree order, and how many positions each shares with the one before."""
    order = sorted(range(len(jobs)), key=lambda j: jobs[j].key)
    shared = [_in_common(a, b) for a, b in pairwise([b"", *(jobs[j].key for j in order)])]
    return np.array(order, dtype=np.int64), np.array(shared, dtype=np.int64)


@dataclass(frozen=True)
class Tree:
    """A packed batch. Jobs are numbered as they were given; ``rank`` is their sorted place."""

    token: Int[np.ndarray, " node"]
    position: Int[np.ndarray, " node"]
    edit: Int[np.ndarray, " node"]
    first: Int[np.ndarray, " node"]
    last: Int[np.ndarray, " node"]
    start: Int[np.ndarray, " node"]
    twin: Int[np.ndarray, " node"]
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


def _delayed(tree: Tree, twins: Sequence[int], first_layers: Int[np.ndarray, " edit"]) -> Tree:
    """Start each node at the first layer that is edited on the way to it or to its twin."""
    ours, theirs = np.concatenate(tree.paths), np.concatenate([tree.paths[j] for j in twins])
    edited = np.minimum(first_layers[tree.edit[ours]], first_layers[tree.edit[theirs]])
    # Each path is lowered below the one before, so that the running minimum starts afresh.
    drop = (tree.position[ours] == 0).cumsum() * (first_layers[0] + 1)
    twin, start = tree.twin.copy(), tree.start.copy()
    twin[ours], start[ours] = theirs, np.minimum.accumulate(edited - drop) + drop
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
        twin=moved[twin[by_start]],
        paths=[moved[path] for path in tree.paths],
    )


def pack(jobs: Sequence[Job], first_layers: Int[np.ndarray, " edit"]) -> Tree:
    """Build the tree. Of the jobs with one prompt, the one edited latest is the others' twin."""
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
        room: The slots needed once every reply is complete.
    """

    jobs: list[int]
    nodes: list[int]
    inherited: int
    room: int


def lanes(tree: Tree, reply_room: int, width: int) -> Iterator[Lane]:
    """Cut the sorted jobs into lanes that hold about ``width`` slots beyond what they share."""
    lane = None
    for j, shared in zip(tree.order.tolist(), tree.shared.tolist(), strict=True):
        path = tree.paths[j]
        adds = len(path) - shared + reply_room
        if lane is None or (adds and lane.room + adds > shared + max(width, shared)):
            if lane is not None:
                yield lane
            lane = Lane([], path[:shared].tolist(), shared, shared)
        lane.jobs.append(j)
        lane.nodes += path[shared:].tolist()
        lane.room += adds
    if lane is not None:
        yield lane
