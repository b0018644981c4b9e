"""A call as a list of jobs, each one prompt under one edit, and what is wanted from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from ..values.edits import Positions, Step, at_positions

#: Takes logits ``[row, vocab]`` and the number of each row's job in the whole call.
Readout = Callable[[Tensor, Int[np.ndarray, " row"]], Tensor]
#: As ``positions``: every token of a reply that is given with its prompt.
REPLY = "reply"


class Input(NamedTuple):
    """A prompt's tokens, then those of any given reply, and the steps to run them under."""

    tokens: Int[np.ndarray, " pos"]
    prompt_length: int
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Request:
    """What to take from a run. The pass stops after the last thing asked for.

    Attributes:
        site: Capture this site at ``layers`` and ``positions``.
        before_edits: Capture it before the steps at that very place act, as a gate reads it.
        readout: Turns the first next-token logits into ``width`` numbers for each job.
        score_reply: In place of ``readout``, sum the log-probabilities of each given reply.
        new_tokens: Decode this many at most, until one of ``stop``.
        uniforms: With ``temperature``, the random numbers that pick each job's tokens.
        gradients: Whether ``readout`` may differentiate.
        budget_share: Scales the number of tokens in a batch.
    """

    site: str | None = None
    layers: tuple[int, ...] = ()
    positions: Positions | str = -1
    before_edits: bool = False
    readout: Readout | None = None
    width: int = 0
    score_reply: bool = False
    new_tokens: int = 0
    stop: tuple[int, ...] = ()
    temperature: float = 0.0
    uniforms: Float[Tensor, "job new_token"] | None = None
    gradients: bool = False
    budget_share: float = 1.0

    @property
    def needs_logits(self) -> bool:
        """Whether the pass must run to its end."""
        return bool(self.readout or self.new_tokens or self.score_reply)

    def read_at(self, prompt_length: int, length: int) -> Int[np.ndarray, " position"]:
        """The positions to capture in a job of ``length`` tokens."""
        if isinstance(self.positions, str):
            return np.arange(prompt_length, length)
        return at_positions(self.positions, np.arange(length), prompt_length).nonzero()[0]


@dataclass
class Result:
    """What a ``Request`` asked for. Narrower layers are padded with 0, and ``replies`` with -1."""

    captured: Float[Tensor, "row layer d"]
    scores: Float[Tensor, "job width"]
    replies: Int[Tensor, "job new_token"]


@dataclass(frozen=True, eq=False)
class Job:
    """One prompt under one edit.

    Attributes:
        edits: For each position, reply included, an index into ``EditTable.steps``.
        key: Eight bytes for each position. Two jobs share a position if their keys agree up to it.
    """

    tokens: Int[np.ndarray, " pos"]
    prompt_length: int
    edits: Int[np.ndarray, " pos_and_reply"]
    key: bytes


class EditTable:
    """Numbers each distinct set of steps that acts on some token. Number 0 is no edit.

    Attributes:
        replayable: Whether a GPU may record every step that acts on a reply.
    """

    def __init__(self, new_tokens: int = 0) -> None:
        self.steps: list[tuple[Step, ...]] = [()]
        self.replayable = True
        self._numbers: dict[tuple[Step, ...], int] = {(): 0}
        self._known: dict[tuple[object, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._new_tokens = new_tokens
        self._own_branch = count(2**30)

    def job(self, tokens: np.ndarray, prompt_length: int, steps: tuple[Step, ...]) -> Job:
        """Work out which steps act at each position."""
        n = len(tokens)
        if (steps, n, prompt_length) not in self._known:
            position = np.arange(n + self._new_tokens)
            edits, own = np.zeros_like(position), np.zeros(n, dtype=bool)
            for step in steps:
                picked = at_positions(step.positions, position, prompt_length)
                if step.change:
                    own |= picked[:n] & step.change.by_job
                    self.replayable &= step.change.replayable or not picked[n:].any()
                for number in set(edits[picked].tolist()):
                    edits[picked & (edits == number)] = self._number((*self.steps[number], step))
            self._known[steps, n, prompt_length] = edits, own
        edits, own = self._known[steps, n, prompt_length]
        branches = np.where(own, next(self._own_branch), edits[:n])
        return Job(
            tokens, prompt_length, edits, (tokens + (branches << 32)).astype(">i8").tobytes()
        )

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
