"""Edits, capture and decoding for one batch, in either layout.

A layout presents its tokens as one flat list, so all of this is written once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..values.devices import OnDevice
from ..values.edits import Context, Decision, Gate, Step
from .families import Point
from .gradients import differentiate_quantised
from .jobs import EditTable, Job, Request, Result
from .network import Network
from .scope import ACTIVE, Scope


class NonFinite(FloatingPointError):
    """The logits hold NaN or +inf."""


class Unsupported(Exception):
    """The prefix tree would be wrong for this model."""


class _Enough(Exception):
    """Everything asked for has been read."""


@dataclass(frozen=True)
class Tokens:
    """The flat tokens of the next pass: the edit on each, and a job that it belongs to."""

    edit: Int[np.ndarray, " token"]
    job: Int[np.ndarray, " token"]


class Layout(Protocol):
    """One batch, from its prompts to the end of its replies."""

    #: For each job, the flat index of each of its tokens, in the first pass.
    paths: list[Int[np.ndarray, " pos"]]
    #: The tokens of the next pass. The same object means that the same steps act on them.
    tokens: Tokens
    #: Whether steps may overwrite what they are given. A user's hook may have kept it.
    owns_activations: bool
    #: Whether passes go through a bridge's components.
    bridged: bool

    def install(self, scope: Scope, last: int | None, read: np.ndarray) -> None:
        """Hook the model. After block ``last``, only the tokens at ``read`` need be right."""

    def resolve(self, index: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """Where the tokens at ``index`` are to be found in the layer that is running."""

    def forward(self, keep: Int[np.ndarray, " row"] | None) -> Float[Tensor, "row vocab"]:
        """Run the pending tokens. Give the logits at ``keep``, or each unfinished job's next."""

    def extend(self, jobs: Int[np.ndarray, " row"], tokens: Int[np.ndarray, " row"]) -> None:
        """Add one token to each of ``jobs``. The other jobs are finished."""


class Batch:
    """Runs the jobs numbered ``numbers``. Call ``run`` in a copied context, under the lock."""

    def __init__(
        self,
        network: Network,
        layout: Layout,
        jobs: Sequence[Job],
        numbers: Int[np.ndarray, " job"],
        edits: EditTable,
        request: Request,
        reads: Sequence[Point],
    ) -> None:
        self._network, self._layout, self._jobs, self._numbers = network, layout, jobs, numbers
        self._request, self._scope = request, Scope(network, bridged=layout.bridged)
        self._unread = {point: column for column, point in enumerate(reads)}
        self._stops_early = not (request.needs_logits or network.customised)
        self._decisions: dict[Gate, Decision] = {}
        self._work: dict[Point, list[tuple[Step, slice | None, OnDevice]]] = {}
        points = cache(network.family.points)
        # A gated push may size itself at a prompt's last token, so that goes before any reply's.
        last = [job.edits[job.prompt_length - 1 :][:1] for job in jobs]
        used = pd.unique(np.concatenate([*last, *(job.edits for job in jobs)])).tolist()
        self._steps = {
            number: [
                (p, step) for step in edits.steps[number] for p in points(step.site, step.layers)
            ]
            for number in used
            if number
        }
        at, pairs = cache(request.read_at), list(zip(jobs, layout.paths, strict=True))
        rows = [path[at(job.prompt_length, len(path))] for job, path in pairs if reads]
        self._wanted = np.concatenate(rows or [np.zeros(0, np.int64)])
        self._wanted_on = OnDevice(self._wanted)
        shape = (len(self._wanted), len(reads), max((point.width for point in reads), default=0))
        self._captured = torch.zeros(shape, dtype=network.embedding.dtype, device=network.device)
        self._keep = [
            path[job.prompt_length - 1 : -1] if request.score_reply else path[-1:]
            for job, path in pairs
        ]

    def run(self) -> Result:
        """Run the prompts, then decode. The result stays on the model's device."""
        request, layout, alive = self._request, self._layout, np.arange(len(self._jobs))
        scores = torch.zeros(len(alive), 0)
        replies = torch.full((len(alive), request.new_tokens), -1)
        with self._scope, torch.set_grad_enabled(request.gradients):
            self._install()
            try:
                logits = self._checked(layout.forward(np.concatenate(self._keep)))
            except _Enough:
                return Result(self._captured, scores, replies)
            if self._unread:
                raise ValueError(f"The model never computed {request.site} in some layers.")
            if request.score_reply:
                scores = self._reply_scores(logits)
            elif request.readout:
                scores = request.readout(logits, self._numbers).detach()
            for step in range(request.new_tokens):
                tokens = self._pick(logits, alive, step)
                going = ~np.isin(tokens, request.stop)
                alive, tokens = alive[going], tokens[going]
                replies.numpy()[alive, step] = tokens
                if not len(alive) or step + 1 == request.new_tokens:
                    break
                planned = layout.tokens
                layout.extend(alive, tokens)
                if layout.tokens is not planned:
                    self._plan()
                logits = self._checked(layout.forward(None))
        return Result(self._captured, scores, replies)

    def _install(self) -> None:
        request, edited = self._request, [pair for s in self._steps.values() for pair in s]
        last = len(self._network.family.layers) - 1
        if self._stops_early:
            last = max(point.layer for point in self._unread)
            last -= request.site in ("resid_pre", "input_norm")
        # A gate after that block reads other tokens, and neurons are counted for every token.
        whole = request.site == "mlp_neurons" or any(
            (step.gate and point.layer > last) or step.site == "mlp_neurons"
            for point, step in edited
        )
        read = np.concatenate([self._wanted, *self._keep])
        self._layout.install(self._scope, None if whole else last, read)
        for point in {*self._unread, *(point for point, _ in edited)}:
            self._scope.hook(point, self._hook)
        if request.gradients:
            differentiate_quantised(self._network, self._scope)
        self._plan()

    def _plan(self) -> None:
        """Work out which steps act at each point in the next pass, and on which tokens."""
        tokens, self._work = self._layout.tokens, {}
        present = set(np.unique(tokens.edit).tolist())
        for number in [number for number in self._steps if number in present]:
            index = (tokens.edit == number).nonzero()[0]
            prompt, begin, end = tokens.job[index], int(index[0]), int(index[-1]) + 1
            where = OnDevice(np.stack([index, prompt, self._numbers[prompt]]))
            span = slice(begin, end) if end - begin == len(index) else None
            for point, step in self._steps[number]:
                work = self._work.setdefault(point, [])
                # Gates read before any step acts, on any token.
                work.insert(len(work) if step.change else 0, (step, span, where))

    def _hook(self, point: Point, _: object, *io: Any) -> Any:
        work = self._work.get(point)
        if ACTIVE.get() is not self._scope or not (work or point in self._unread):
            return None
        x = point.read(*io)
        if self._request.before_edits:
            self._capture(point, x)
        if work and (self._request.gradients or not self._layout.owns_activations):
            x = x.clone()
        for step, span, where in work or ():
            index, prompt, job = where[x.device]
            context = Context(point.layer, prompt, job, partial(self._read, x), self._decisions)
            step.run(x, span or index, context)
        self._capture(point, x)
        return point.write(x, *io) if work else None

    def _capture(self, point: Point, x: Float[Tensor, "token d"]) -> None:
        if point in self._unread:
            rows = x.detach()[self._layout.resolve(self._wanted_on[x.device])]
            self._captured[:, self._unread.pop(point), : point.width] = rows
            if self._stops_early and not self._unread:
                raise _Enough

    def _read(self, x: Tensor, positions: Sequence[int]) -> Float[Tensor, "job position d"]:
        index = [
            path[: job.prompt_length].take(positions, mode="wrap")
            for job, path in zip(self._jobs, self._layout.paths, strict=True)
        ]
        return x[self._layout.resolve(torch.as_tensor(np.stack(index), device=x.device))]

    def _checked(self, logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
        if self._request.needs_logits and not logits.amax(-1).isfinite().all():
            raise NonFinite(f"NaN or infinite logits, in {self._captured.dtype}.")
        return logits

    def _reply_scores(self, logits: Float[Tensor, "token vocab"]) -> Float[Tensor, "job 1"]:
        given = np.concatenate([job.tokens[job.prompt_length :] for job in self._jobs])
        targets = torch.as_tensor(given, device=logits.device)
        each = -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none").cpu()
        return torch.stack([part.sum(0, True) for part in each.split([*map(len, self._keep)])])

    def _pick(self, logits: Tensor, alive: np.ndarray, step: int) -> Int[np.ndarray, " row"]:
        request = self._request
        if request.uniforms is None:
            return logits.argmax(-1).cpu().numpy()
        # Inverse-CDF sampling, so that a job's reply does not depend on its batch.
        logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64.
        total = (logits.double() / request.temperature).softmax(-1).cumsum(-1)
        drawn = request.uniforms[self._numbers[alive], step, None].to(total)
        return torch.searchsorted(total, drawn * total[:, -1:])[:, 0].cpu().numpy()
