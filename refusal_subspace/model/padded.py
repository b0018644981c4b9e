"""The layout that every model can take: one left-padded row for each job."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from .batch import Tokens
from .families import Point
from .jobs import Job
from .network import Network
from .scope import ACTIVE, Scope


def trained_length(network: Network) -> float:
    """The length past which longrope rotates every position of a pass differently."""
    rope = getattr(network.config, "rope_parameters", None) or {}
    return (
        rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else np.inf
    )


class PaddedLayout:
    """An ordinary batch, as ``transformers`` and the user's hooks expect one."""

    owns_activations = False

    def __init__(self, network: Network, jobs: Sequence[Job], new_tokens: int) -> None:
        self._network, self._decodes = network, new_tokens > 1
        self.bridged = network.watched or network.copies is not None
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
        self._pend(0)

    def _pend(self, cached: int) -> None:
        """The next pass runs the columns from ``cached`` on."""
        self._columns = slice(cached, self._width)
        edits, padding = self._edits[:, self._columns], self._mask[:, self._columns] == 0
        self.tokens = Tokens(edits.ravel(), np.arange(len(edits)).repeat(edits.shape[1]))
        self._padding = torch.as_tensor(padding).reshape(-1, 1) if padding.any() else None

    def install(self, scope: Scope, last: int | None, read: np.ndarray) -> None:
        def wipe(point: Point, _: object, *io: Any) -> Any:
            """Attention weighs padding by zero, but zero times NaN is NaN."""
            if ACTIVE.get() is not scope or self._padding is None:
                return None
            x = point.read(*io)
            return point.write(x.masked_fill(self._padding.to(x.device), 0), *io)

        for point in self._network.family.points("resid_pre", None):
            scope.hook(point, wipe)

    def resolve(self, index: Tensor) -> Tensor:
        return index

    def forward(self, keep: Int[np.ndarray, " row"] | None) -> Float[Tensor, "row vocab"]:
        network = self._network
        ids = torch.as_tensor(self._ids[:, self._columns], device=network.device)
        mask = torch.as_tensor(self._mask[:, : self._width], device=ids.device)
        width = ids.shape[1]
        rows, columns = divmod(self._alive * width + width - 1 if keep is None else keep, width)
        # A tensor, since with a number Gemma 4 drops the other tokens from its last layers.
        kept = torch.arange(columns.min(initial=width - 1), width, device=ids.device)
        if network.hf is None:
            return self._hooked_transformer(ids, mask, kept)[rows, columns - width]
        offered = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, self._columns],
            "past_key_values": self._cache,
            "logits_to_keep": kept.cpu(),
        }
        known = inspect.signature(type(network.hf).forward).parameters
        options = {name: value for name, value in offered.items() if name in known}
        options["use_cache"] = self._decodes and "past_key_values" in known
        output = network.hf(input_ids=ids, attention_mask=mask, return_dict=True, **options)
        self._cache = getattr(output, "past_key_values", None)
        return output.logits[rows, columns - width]

    def _hooked_transformer(self, ids: Tensor, mask: Tensor, kept: Tensor) -> Tensor:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        model, scope = self._network.lens, ACTIVE.get()
        if self._decodes and self._cache is None:
            self._cache = TransformerLensKeyValueCache.init_cache(model.cfg, ids.device, len(ids))
        with model.unembed.register_forward_pre_hook(
            lambda _, args: (args[0][:, kept],) if ACTIVE.get() is scope else None
        ):
            return model(ids, attention_mask=mask[:, self._columns], past_kv_cache=self._cache)

    def extend(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        self._ids[jobs, self._width], self._alive = tokens, jobs
        self._width += 1
        if self._width - 1 == trained_length(self._network):
            # Phi-3's `generate` starts again here, so that every key has the long rotation.
            ids = torch.as_tensor(self._ids[:, : self._width], device=self._network.device)
            inputs = self._network.hf.prepare_inputs_for_generation(
                ids, past_key_values=self._cache
            )
            self._cache = inputs.get("past_key_values")
        self._pend(0 if self._cache is None else self._width - 1)
