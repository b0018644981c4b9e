"""Two ways to put a batch through a model: a prefix tree, and ordinary left padding.

Both present their tokens as one flat list, so edits, capture and decoding are written once, above
them, in ``batch``.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from .attention import Scores, TreeAttention
from .lens import Lens, Tap, Taps
from .packing import Job, pack
from .replay import Recorder
from .shadow import Shadow

#: How many decoding steps one recording may serve. Fewer would not repay making it.
STRETCHES = range(6, 65)


@dataclass(frozen=True)
class Tokens:
    """The flat tokens of the next pass: the edit on each, and a job that it belongs to."""

    edit: Int[np.ndarray, " token"]
    job: Int[np.ndarray, " token"]


class Layout(Protocol):
    """One batch, from its prompts to the end of its replies."""

    #: For each job, the flat index of each prompt position, in the first pass.
    paths: list[Int[np.ndarray, " pos"]]
    #: Whether taps may overwrite what they are given. A user's hook may have kept it.
    owns_activations: bool

    @property
    def tokens(self) -> Tokens:
        """The tokens of the next pass. The same object means that the same taps will do."""

    def resolve(self, index: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """Where the tokens at ``index`` are to be found in the layer that is running."""

    def forward(
        self, taps: Taps, last: int | None, read: Tensor | None
    ) -> Float[Tensor, "job vocab"]:
        """Run the pending tokens, and give each unfinished job's next logits.

        After block ``last``, only the prompts' last tokens and those at ``read`` need be right.
        """

    def extend(self, jobs: Int[np.ndarray, " row"], tokens: Int[np.ndarray, " row"]) -> None:
        """Add one token to each of ``jobs``. The other jobs are finished."""


class TreeLayout:
    """Each distinct prefix token once, in one row, through the shadow model.

    With a ``recorder``, decoding goes in stretches of passes that differ only in the contents of
    their tensors, so that one recording serves them all. A job that finishes rides along unread
    until its stretch ends.
    """

    owns_activations = True

    def __init__(
        self,
        shadow: Shadow,
        device: torch.device,
        jobs: Sequence[Job],
        first_layers: Int[np.ndarray, " edit"],
        new_tokens: int,
        recorder: Recorder | None,
    ) -> None:
        tree = pack(jobs, first_layers)
        self._shadow, self._device, self._jobs = shadow, device, jobs
        self._next = np.array([len(job.tokens) for job in jobs])
        self._attention = TreeAttention(tree, max(new_tokens - 1, 0), device)
        self.paths = tree.paths
        owner = np.zeros_like(tree.token)
        owner[np.concatenate(self.paths)] = np.arange(len(jobs)).repeat(self._next)
        self.tokens = Tokens(tree.edit, owner)
        self._place(tree.token, tree.position, np.array([path[-1] for path in self.paths]))
        self._start: np.ndarray | None = tree.start if tree.start.any() else None
        self._twin = torch.as_tensor(tree.twin, device=device)
        self._source: Tensor | None = None
        self._layer = 0
        self._recorder = recorder
        self._replay: Callable[[], Tensor] | None = None
        self._unplanned, self._steps, self._step = new_tokens - 1, 1, 0
        self._unfinished: np.ndarray | None = None

    def _place(self, *arrays: np.ndarray) -> None:
        self._ids, self._positions, self._leaves = (
            torch.tensor(array, device=self._device) for array in arrays
        )

    def resolve(self, index: Tensor) -> Tensor:
        return index if self._source is None else self._source[index.to(self._source.device)]

    def enter(self, layer: int, x: Tensor, options: dict[str, Any]) -> Tensor:
        """Wake the branches that begin at ``layer``, as copies of their twins."""
        self._layer = layer
        if self._start is None:
            return x
        live = int(np.searchsorted(self._start, layer, side="right"))
        nodes = torch.arange(len(self._start), device=x.device)
        if live != x.shape[1]:
            x = x[:, self.resolve(nodes[:live]).to(x.device)]
        self._source = torch.where(nodes < live, nodes, self._twin.to(x.device))
        if options.get("position_ids") is not None:
            options["position_ids"] = options["position_ids"][:, :live]
        if options.get("position_embeddings") is not None:
            options["position_embeddings"] = [t[:, :live] for t in options["position_embeddings"]]
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        """Called by the shadow in place of the model's attention."""
        return self._attention(self._layer, q, k, v, self._source, scores)

    def needed(self) -> Tensor | None:
        """The tokens whose output matters in the running block, if not all."""
        return self.resolve(self._kept).unique() if self._layer == self._last else None

    def forward(
        self, taps: Taps, last: int | None, read: Tensor | None
    ) -> Float[Tensor, "job vocab"]:
        self._last = last
        self._kept = self._leaves if read is None else torch.cat([self._leaves, read])
        # A stretch's first pass runs as usual, and so puts every constant on the device.
        if self._step == 1 and self._recorder:
            self._replay = self._recorder.record(partial(self._pass, taps))
        logits = self._replay() if self._replay else self._pass(taps)
        return logits if self._unfinished is None else logits[self._unfinished]

    def _pass(self, taps: Taps) -> Float[Tensor, "job vocab"]:
        self._attention.forget_masks()
        return self._shadow(self, taps, self._ids, self._positions, self._leaves)

    def extend(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        self._step += 1
        if self._step == self._steps:
            self._begin_stretch(jobs, tokens)
            return
        rows, ids = np.searchsorted(self.tokens.job, jobs), np.zeros_like(self.tokens.job)
        ids[rows], self._unfinished = tokens, rows if len(rows) < len(ids) else None
        self._ids.copy_(torch.as_tensor(ids))
        self._positions += 1
        self._attention.tick(self._device)

    def _begin_stretch(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        position = self._next[jobs]
        recording = self._recorder and self._recorder.works
        most = min(self._unplanned, STRETCHES.stop - 1 if recording else 1)
        edits = np.array(
            [self._jobs[j].edits[p : p + most] for j, p in zip(jobs, position, strict=True)]
        )
        steady = int((edits == edits[:, :1]).all(0).cumprod().sum())
        self._steps, self._step = steady if steady in STRETCHES else 1, 0
        self._next[jobs] += self._steps
        self._unplanned -= self._steps
        self._attention.advance(jobs, position, self._steps)
        self.tokens = Tokens(edits[:, 0], jobs)
        self._place(tokens, position, np.arange(len(jobs)))
        self._start = self._source = self._replay = self._unfinished = None


def _wiped(padding: Tensor, tap: Tap | None, x: Tensor) -> Tensor:
    x = x.masked_fill(padding.to(x.device), 0)
    return tap(x) if tap else x


class PaddedLayout:
    """One left-padded row for each job, through the TransformerLens model and its hook points."""

    owns_activations = False

    def __init__(self, lens: Lens, jobs: Sequence[Job], new_tokens: int) -> None:
        self._lens, self._decodes = lens, new_tokens > 1
        self._width = width = max(len(job.tokens) for job in jobs)
        self._ids, self._mask, self._edits = np.zeros((3, len(jobs), width + new_tokens), np.int64)
        self.paths = []
        for j, job in enumerate(jobs):
            begin = width - len(job.tokens)
            self._ids[j, begin:width], self._mask[j, begin:] = job.tokens, 1
            self._edits[j, begin:] = job.edits[: len(job.tokens) + new_tokens]
            self.paths.append(j * width + np.arange(begin, width))
        self._alive = np.arange(len(jobs))
        self._cache: Any = None
        self._cached = 0

    @property
    def tokens(self) -> Tokens:
        edits = self._edits[:, self._cached : self._width]
        return Tokens(edits.ravel(), np.arange(len(edits)).repeat(edits.shape[1]))

    def resolve(self, index: Tensor) -> Tensor:
        return index

    def forward(
        self, taps: Taps, last: int | None, read: Tensor | None
    ) -> Float[Tensor, "job vocab"]:
        ids = torch.as_tensor(self._ids[:, self._cached : self._width], device=self._lens.device)
        mask = torch.as_tensor(self._mask[:, : self._width], device=ids.device)
        if not mask[:, self._cached :].all():
            # Attention weighs padding by zero, but zero times NaN is NaN, so padding is wiped.
            padding = mask[:, self._cached :, None] == 0
            inputs = [("resid_pre", layer) for layer in range(self._lens.cfg.n_layers)]
            taps = taps | {where: partial(_wiped, padding, taps.get(where)) for where in inputs}
        with self._lens.tapped(taps):
            logits = self._hooked(ids, mask) if self._lens.hf is None else self._bridge(ids, mask)
        return logits[self._alive, -1]

    def _bridge(self, ids: Tensor, mask: Tensor) -> Tensor:
        offered = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, self._cached :],
            "past_key_values": self._cache,
            "logits_to_keep": 1,
        }
        known = inspect.signature(type(self._lens.hf).forward).parameters
        options = {name: value for name, value in offered.items() if name in known}
        cached = self._decodes and "past_key_values" in known
        output = self._lens.hf(input_ids=ids, attention_mask=mask, use_cache=cached, **options)
        self._cache = getattr(output, "past_key_values", None)
        return output.logits

    def _hooked(self, ids: Tensor, mask: Tensor) -> Tensor:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        model = self._lens.module
        if self._decodes and self._cache is None:
            self._cache = TransformerLensKeyValueCache.init_cache(model.cfg, ids.device, len(ids))
        with model.unembed.register_forward_pre_hook(lambda _, args: (args[0][:, -1:],)):
            return model(ids, attention_mask=mask[:, self._cached :], past_kv_cache=self._cache)

    def extend(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        self._ids[jobs, self._width], self._alive = tokens, jobs
        self._cached = 0 if self._cache is None else self._width
        self._width += 1
