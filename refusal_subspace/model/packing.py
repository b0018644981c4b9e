"""Lay prompts out as a prefix tree: each distinct prefix token is computed once.

Jobs are sorted by (edit, token) at each position, so a job shares with the rest exactly what it
shares with the job before it. Every node of the tree then serves one run of sorted jobs,
``first <= job <= last``, and a token may attend to a node if its job is in that run and the node
comes no later. Nothing here knows a model.

A branch whose edits begin at layer ``l`` equals its unedited *twin* below ``l``. Such nodes join
the pass at ``l``; nodes are ordered by that layer, so the live ones are always a prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from ..values.edits import Step, at_positions


@dataclass(frozen=True, eq=False)
class Job:
    """One prompt under one edit.

    Attributes:
        edits: For each position, reply included, an index into ``EditTable.steps``.
    """

    tokens: Int[np.ndarray, " pos"]
    edits: Int[np.ndarray, " pos_and_reply"]

    @property
    def key(self) -> Int[np.ndarray, " pos"]:
        """Two jobs share a position if their keys agree up to it."""
        return self.tokens + (self.edits[: len(self.tokens)] << 32)


class EditTable:
    """Numbers each distinct set of steps that acts on some token. Number 0 is no edit."""

    def __init__(self, new_tokens: int = 0) -> None:
        self.steps: list[tuple[Step, ...]] = [()]
        self._numbers: dict[tuple[Step, ...], int] = {(): 0}
        self._known: dict[tuple[tuple[Step, ...], int], np.ndarray] = {}
        self._new_tokens = new_tokens

    def job(self, tokens: Int[np.ndarray, " pos"], steps: tuple[Step, ...]) -> Job:
        """Work out which steps act at each position."""
        n = len(tokens)
        if (steps, n) not in self._known:
            position = np.arange(n + self._new_tokens)
            edits = np.zeros_like(position)
            for step in steps:
                picked = at_positions(step.positions, position, n)
                for number in set(edits[picked].tolist()):
                    edits[picked & (edits == number)] = self._number((*self.steps[number], step))
            self._known[steps, n] = edits
        return Job(tokens, self._known[steps, n])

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


def sort_jobs(jobs: Sequence[Job]) -> tuple[Int[np.ndarray, " job"], Int[np.ndarray, " job"]]:
    """The jobs in tree order, and how many positions each shares with the one before."""
    keys = [job.key for job in jobs]
    order = sorted(range(len(jobs)), key=lambda i: keys[i].astype(">i8").tobytes())
    shared = np.zeros(len(jobs), dtype=np.int64)
    for rank in range(1, len(jobs)):
        a, b = keys[order[rank - 1]], keys[order[rank]]
        n = min(len(a), len(b))
        differ = (a[:n] != b[:n]).nonzero()[0]
        shared[rank] = differ[0] if len(differ) else n
    return np.array(order, dtype=np.int64), shared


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

    def work(self, n_layers: int) -> int:
        """How many (token, layer) pairs a pass computes."""
        return int((n_layers - self.start).sum())


def _grow(
    jobs: Sequence[Job], first_layers: np.ndarray, twins: Sequence[tuple[int, int]] = ()
) -> Tree:
    order, shared = sort_jobs(jobs)
    size = sum(len(job.tokens) for job in jobs) - int(shared.sum())
    token, position, edit, first, last, start = np.zeros((6, size), dtype=np.int64)
    paths: list[np.ndarray] = [token[:0]] * len(jobs)
    path, made = token[:0], 0
    for rank, (j, keep) in enumerate(zip(order.tolist(), shared.tolist(), strict=True)):
        job, n = jobs[j], len(jobs[j].tokens)
        new = slice(made, made + n - keep)
        token[new], edit[new], first[new] = job.tokens[keep:], job.edits[keep:n], rank
        position[new] = np.arange(keep, n)
        paths[j] = path = np.concatenate([path[:keep], np.arange(new.start, new.stop)])
        last[path], made = rank, new.stop
    twin = np.arange(size)
    for j, plain in twins:
        differs = paths[j] != paths[plain]
        begins = np.minimum.accumulate(first_layers[edit[paths[j]]])
        twin[paths[j]], start[paths[j][differs]] = paths[plain], begins[differs]
    by_start = np.argsort(start, kind="stable")
    moved = np.argsort(by_start)
    return Tree(
        token[by_start],
        position[by_start],
        edit[by_start],
        first[by_start],
        last[by_start],
        start[by_start],
        moved[twin[by_start]],
        [moved[path] for path in paths],
        order,
        np.argsort(order),
        shared,
    )


def pack(jobs: Sequence[Job], first_layers: Int[np.ndarray, " edit"]) -> Tree:
    """Build the tree, with unedited twins appended to the jobs where that saves work."""
    tree, n_layers = _grow(jobs, first_layers), int(first_layers[0])
    late = [j for j, job in enumerate(jobs) if first_layers[job.edits[0]] > 0]
    distinct = {jobs[j].tokens.tobytes(): jobs[j].tokens for j in late}
    if len(distinct) == len(late) or not tree.edit.any():
        return tree
    number = {key: len(jobs) + i for i, key in enumerate(distinct)}
    plain = [Job(tokens, np.zeros_like(tokens)) for tokens in distinct.values()]
    twins = [(j, number[jobs[j].tokens.tobytes()]) for j in late]
    twinned = _grow([*jobs, *plain], first_layers, twins)
    return min(tree, twinned, key=lambda t: t.work(n_layers))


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


def lanes(tree: Tree, reply_room: Sequence[int], width: int) -> Iterator[Lane]:
    """Cut the sorted jobs into lanes that hold about ``width`` slots beyond what they share."""
    lane = None
    for j, shared in zip(tree.order.tolist(), tree.shared.tolist(), strict=True):
        path = tree.paths[j]
        adds = len(path) - shared + reply_room[j]
        if lane is None or (adds and lane.room + adds > shared + max(width, shared)):
            if lane is not None:
                yield lane
            lane = Lane([], path[:shared].tolist(), shared, shared)
        lane.jobs.append(j)
        lane.nodes += path[shared:].tolist()
        lane.room += adds
    if lane is not None:
        yield lane
