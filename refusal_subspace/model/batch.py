"""Edits, capture and decoding for one batch, in either layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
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


@dataclass
class Batch:
    """Runs the jobs numbered ``numbers``, already laid out."""

    layout: Layout
    edits: EditTable
    request: Request
    numbers: Int[np.ndarray, " job"]
    n_layers: int
    whole_pass: bool
    _memory: dict[Any, Any] = field(default_factory=dict)
    _read: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    @property
    def _stops_early(self) -> bool:
        request = self.request
        return bool(request.sites) and not (
            self.whole_pass or request.readout or request.new_tokens
        )

    def run(self) -> Result:
        """Run the prompts, then decode."""
        request, paths = self.request, self.layout.paths
        scores = torch.zeros(len(paths), request.width)
        replies = torch.full((len(paths), request.new_tokens), -1)
        wanted = None
        if request.sites:
            wanted = torch.as_tensor(np.concatenate([p[request.read_at(len(p))] for p in paths]))
        try:
            logits = self._forward(wanted, prompts=True)
        except _Enough:
            pass
        else:
            if request.readout:
                scores = request.readout(logits, self.numbers).detach()
            self._decode(logits, replies)
        captured = [
            torch.stack([self._read[site, layer] for layer in request.layers], dim=1)
            for site in request.sites
        ]
        return Result(torch.stack(captured) if captured else torch.zeros(0), scores, replies)

    def _decode(self, logits: Tensor, replies: Int[Tensor, "job new_token"]) -> None:
        request, alive = self.request, np.arange(len(replies))
        for step in range(request.new_tokens):
            if request.uniforms is None:
                picked = logits.argmax(-1)
            else:  # Inverse-CDF sampling, so that a job's reply does not depend on its batch.
                total = (logits.cpu().double() / request.temperature).softmax(-1).cumsum(-1)
                drawn = request.uniforms[self.numbers[alive], step, None].to(total)
                picked = torch.searchsorted(total, drawn * total[:, -1:])[:, 0]
            tokens = picked.cpu().numpy()
            going = ~np.isin(tokens, request.stop)
            alive, tokens = alive[going], tokens[going]
            replies.numpy()[alive, step] = tokens
            if not len(alive) or step + 1 == request.new_tokens:
                return
            self.layout.extend(alive, tokens)
            logits = self._forward(None, prompts=False)

    def _forward(self, wanted: Tensor | None, *, prompts: bool) -> Float[Tensor, "job vocab"]:
        work: dict[tuple[str, int], list[tuple[Step, dict[Any, Tensor]]]] = {}
        tokens = self.layout.tokens
        for number in np.unique(tokens.edit[tokens.edit > 0]):
            index = (tokens.edit == number).nonzero()[0]
            places = {None: torch.as_tensor(np.stack([index, tokens.job[index]]))}
            for step in self.edits.steps[number]:
                for layer in range(self.n_layers) if step.layers is None else step.layers:
                    work.setdefault((step.site, layer), []).append((step, places))
        reads = (
            []
            if wanted is None
            else [(s, n) for s in self.request.sites for n in self.request.layers]
        )
        taps: Taps = {
            where: partial(
                self._tap, where, work.get(where, []), wanted if where in reads else None, prompts
            )
            for where in {*work, *reads}
        }
        request, last = self.request, self.n_layers - 1
        if self._stops_early:
            last = max(request.layers) - (request.sites in (("resid_pre",), ("input_norm",)))
        # An edit after that block may read other positions, as a gate does.
        spare = prompts and not any(layer > last for _, layer in work)
        logits = self.layout.forward(taps, last if spare else None, wanted)
        if (request.readout or request.new_tokens) and not logits.amax(-1).isfinite().all():
            raise NonFinite
        return logits

    def _tap(
        self,
        where: tuple[str, int],
        work: Sequence[tuple[Step, dict[Any, Tensor]]],
        wanted: Tensor | None,
        prompts: bool,
        activation: Float[Tensor, "batch pos ..."],
    ) -> Float[Tensor, "batch pos ..."]:
        original = x = activation.reshape(activation.shape[0] * activation.shape[1], -1)
        for step, places in work:
            if x.device not in places:
                places[x.device] = places[None].to(x.device)
            index, job = places[x.device]
            everywhere = len(index) == len(x)
            if x is original and not everywhere:
                x = x.clone()
            read = partial(self._at, x) if prompts else None
            visit = Visit(where[1], job, read, self._memory)
            x = step.run(x, None if everywhere else index, visit)
        if wanted is not None:
            self._read[where] = x.detach()[self.layout.resolve(wanted).to(x.device)].cpu()
            everything = len(self.request.sites) * len(self.request.layers)
            if self._stops_early and len(self._read) == everything:
                raise _Enough
        return x.reshape(activation.shape)

    def _at(self, x: Tensor, positions: Sequence[int]) -> Float[Tensor, "job position d"]:
        index = np.stack([path.take(positions, mode="wrap") for path in self.layout.paths])
        return x[self.layout.resolve(torch.as_tensor(index)).to(x.device)]
