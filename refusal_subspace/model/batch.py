"""Edits, capture and decoding for one batch, in either layout."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..values.edits import Positions, Step, Visit, at_positions
from .layouts import Layout
from .lens import Taps
from .packing import EditTable

#: Takes logits ``[row, vocab]`` and the number of each row's job in the whole call.
Readout = Callable[[Tensor, Int[np.ndarray, " row"]], Tensor]


@dataclass(frozen=True)
class Request:
    """What to take from a run. The pass stops after the last thing asked for.

    Attributes:
        sites: Capture these sites at ``layers`` and ``positions``.
        readout: Turns the first next-token logits into ``width`` numbers for each job.
        new_tokens: Decode this many at most, until one of ``stop``.
        uniforms: With ``temperature``, the random numbers that pick each job's tokens.
        gradients: Whether ``readout`` may differentiate.
        room: Scales the token budget.
    """

    sites: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    positions: Positions = -1
    readout: Readout | None = None
    width: int = 0
    new_tokens: int = 0
    stop: tuple[int, ...] = ()
    temperature: float = 0.0
    uniforms: Float[Tensor, "job new_token"] | None = None
    gradients: bool = False
    room: float = 1.0

    def read_at(self, length: int) -> Int[np.ndarray, " position"]:
        """The positions to capture in a prompt of ``length`` tokens."""
        return at_positions(self.positions, np.arange(length), length).nonzero()[0]


@dataclass
class Result:
    """What a ``Request`` asked for. ``replies`` is padded with -1."""

    captured: Float[Tensor, "site row layer d"]
    scores: Float[Tensor, "job width"]
    replies: Int[Tensor, "job new_token"]


class NonFinite(FloatingPointError):
    """The logits hold NaN or +inf."""


class _Enough(Exception):
    """Everything asked for has been read."""


#: Gives, on any device, where one edit's tokens are in the pass, and their prompts and jobs.
_Place = Callable[[torch.device], tuple[Tensor | slice, Tensor, Tensor]]
_Work = dict[tuple[str, int], list[tuple[Step, _Place]]]


def _place(index: np.ndarray, prompt: np.ndarray, numbers: np.ndarray) -> _Place:
    columns = torch.as_tensor(np.stack([index, prompt, numbers[prompt]]))
    span = slice(int(index[0]), int(index[-1]) + 1)

    @cache
    def on(device: torch.device) -> tuple[Tensor | slice, Tensor, Tensor]:
        # Waiting here would stop the host from queueing work ahead of the GPU.
        scattered, prompts, jobs = columns.to(device, non_blocking=device.type == "cuda")
        return span if span.stop - span.start == len(index) else scattered, prompts, jobs

    return on


@dataclass
class Batch:
    """Runs the jobs numbered ``numbers``, already laid out. The result stays on ``device``."""

    layout: Layout
    edits: EditTable
    request: Request
    numbers: Int[np.ndarray, " job"]
    n_layers: int
    device: torch.device
    whole_pass: bool
    _memory: dict[Any, Any] = field(default_factory=dict)
    _captured: Tensor = field(default_factory=lambda: torch.zeros(0))
    _unread: set[tuple[str, int]] = field(default_factory=set)

    @property
    def _stops_early(self) -> bool:
        request = self.request
        return bool(request.sites) and not (
            self.whole_pass or request.readout or request.new_tokens
        )

    def run(self) -> Result:
        """Run the prompts, then decode."""
        request, paths = self.request, self.layout.paths
        scores = torch.zeros(len(paths), 0)
        replies = torch.full((len(paths), request.new_tokens), -1)
        with suppress(_Enough):
            logits = self._prefill()
            if request.readout:
                scores = request.readout(logits, self.numbers).detach()
            self._decode(logits, replies)
        return Result(self._captured, scores, replies)

    def _prefill(self) -> Float[Tensor, "job vocab"]:
        request, wanted, last = self.request, None, self.n_layers - 1
        if request.sites:
            at = cache(request.read_at)
            index = np.concatenate([path[at(len(path))] for path in self.layout.paths])
            wanted = torch.as_tensor(index, device=self.device)
            self._unread = {*product(request.sites, request.layers)}
        if self._stops_early:
            last = max(request.layers) - (request.sites in (("resid_pre",), ("input_norm",)))
        work = self._work()
        taps = self._taps(work, wanted, prompts=True)
        # An edit after that block may read other positions, as a gate does.
        spare = not any(layer > last for _, layer in work)
        return self._checked(self.layout.forward(taps, last if spare else None, wanted))

    def _checked(self, logits: Float[Tensor, "job vocab"]) -> Float[Tensor, "job vocab"]:
        request = self.request
        if (request.readout or request.new_tokens) and not logits.amax(-1).isfinite().all():
            raise NonFinite
        return logits

    def _decode(self, logits: Tensor, replies: Int[Tensor, "job new_token"]) -> None:
        request, alive, tapped = self.request, np.arange(len(replies)), None
        for step in range(request.new_tokens):
            if request.uniforms is None:
                picked = logits.argmax(-1)
            else:  # Inverse-CDF sampling, so that a job's reply does not depend on its batch.
                logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64.
                total = (logits.double() / request.temperature).softmax(-1).cumsum(-1)
                drawn = request.uniforms[self.numbers[alive], step, None].to(total)
                picked = torch.searchsorted(total, drawn * total[:, -1:])[:, 0]
            tokens = picked.cpu().numpy()
            going = ~np.isin(tokens, request.stop)
            alive, tokens = alive[going], tokens[going]
            replies.numpy()[alive, step] = tokens
            if not len(alive) or step + 1 == request.new_tokens:
                return
            self.layout.extend(alive, tokens)
            if self.layout.tokens is not tapped:
                tapped, taps = self.layout.tokens, self._taps(self._work(), None, prompts=False)
            logits = self._checked(self.layout.forward(taps, None, None))

    def _work(self) -> _Work:
        """The steps of the next pass, by site and layer."""
        work: _Work = {}
        tokens = self.layout.tokens
        for number in np.unique(tokens.edit[tokens.edit > 0]):
            index = (tokens.edit == number).nonzero()[0]
            place = _place(index, tokens.job[index], self.numbers)
            for step in self.edits.steps[number]:
                for layer in range(self.n_layers) if step.layers is None else step.layers:
                    work.setdefault((step.site, layer), []).append((step, place))
        return work

    def _taps(self, work: _Work, wanted: Tensor | None, *, prompts: bool) -> Taps:
        reads = self._unread
        return {
            where: partial(
                self._tap, where, work.get(where, []), wanted if where in reads else None, prompts
            )
            for where in {*work, *reads}
        }

    def _tap(
        self,
        where: tuple[str, int],
        work: Sequence[tuple[Step, _Place]],
        wanted: Tensor | None,
        prompts: bool,
        activation: Float[Tensor, "batch pos ..."],
    ) -> Float[Tensor, "batch pos ..."]:
        x = activation.reshape(activation.shape[0] * activation.shape[1], -1)
        if work and (self.request.gradients or not self.layout.owns_activations):
            x = x.clone()
        read = partial(self._at, x) if prompts else None
        for step, place in work:
            index, prompt, job = place(x.device)
            step.run(x, index, Visit(where[1], prompt, job, read, self._memory))
        if wanted is not None:
            self._capture(*where, x.detach()[self.layout.resolve(wanted).to(x.device)])
        return x.reshape(activation.shape)

    def _capture(self, site: str, layer: int, rows: Float[Tensor, "row d"]) -> None:
        sites, layers = self.request.sites, self.request.layers
        if self._captured.ndim == 1:
            shape = (len(sites), len(rows), len(layers), rows.shape[1])
            self._captured = rows.new_full(shape, torch.nan, device=self.device)
        self._captured[sites.index(site), :, layers.index(layer)] = rows
        self._unread.discard((site, layer))
        if self._stops_early and not self._unread:
            raise _Enough

    def _at(self, x: Tensor, positions: Sequence[int]) -> Float[Tensor, "job position d"]:
        index = np.stack([path.take(positions, mode="wrap") for path in self.layout.paths])
        return x[self.layout.resolve(torch.as_tensor(index)).to(x.device)]
