"""An edit inside a plain ``transformers`` model.

For the length of the block, ``forward`` and ``generate`` are wrapped. Each pass is hooked as the
runner's are, under the same lock, so threads and interrupts are as safe here as there.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...values import Edit
from ...values.edits import Step
from ..families import Point
from ..network import Network, Wrapper
from ..scope import ACTIVE, Scope
from ..validation import check_origins, check_steps
from .rows import Rows, checked_length

_NOTES = "refusal_subspace_prompts"
#: Within ``generate``: the blocks that it runs under.
_GENERATING: ContextVar[list["_Block"] | None] = ContextVar("generating", default=None)


@dataclass(eq=False)
class _Block:
    """One ``with edit.applied(...)``, and the batch that it last saw."""

    network: Network
    steps: tuple[Step, ...]
    prompt_length: int | None
    thread: int = field(default_factory=threading.get_ident)
    generating: bool = False
    rows: Rows | None = None
    ids: Tensor | None = None

    @property
    def is_mine(self) -> bool:
        """Whether the running thread entered it."""
        return self.thread == threading.get_ident()

    def follow(self, inputs: dict[str, Any]) -> Rows:
        """Place a pass's tokens: in a new prompt, or in the reply to one that has been run."""
        ids, mask, cache = inputs.get("input_ids"), inputs.get("attention_mask"), _cache(inputs)
        batch, width = (inputs["inputs_embeds"] if ids is None else ids).shape[:2]
        rows = self.rows if self.generating else getattr(cache, _NOTES, {}).get(self.steps)
        if inputs.get("cache_params") is not None:  # A recurrent state does not count its tokens.
            past = int(rows.position.max()) + 1 if rows else 0
        else:
            past = 0 if cache is None else int(cache.get_seq_length())
        real = np.ones((batch, past + width), dtype=bool)
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= real.shape[1]:
            real = mask.cpu().numpy().astype(bool)
        elif (given := inputs.get("position_ids")) is not None and given.ndim == 2:
            # A static cache's mask is square, and then only the positions show the padding.
            real &= np.arange(past + width)[::-1] <= given[:, -1:].cpu().numpy()
        position = np.where(real, real.cumsum(1) - 1, -1)[:, -width:]
        if not (self.generating or past):
            longer = ids is not None and self.ids is not None and torch.equal(ids[:, :-1], self.ids)
            rows = self.rows if longer else None
        elif rows and len(rows.lengths) != batch:
            raise ValueError(
                f"This cache was filled under the edit for {len(rows.lengths)} rows, and now has "
                f"{batch}. Repeat or select the prompts before running them."
            )
        elif rows and not self.generating and (real[:, :-width].sum(1) < rows.lengths[:, 0]).any():
            rows = None  # The cache has been cut back into its prompt.
        end = self.prompt_length or real.shape[1]
        lengths = real[:, :end].sum(1, keepdims=True) + max(end - real.shape[1], 0)
        if rows and not (self.generating and end >= real.shape[1]):
            lengths = rows.lengths
        self.rows, self.ids = Rows(lengths, position, rows.decisions if rows else {}), ids
        return self.rows


class _Notes(dict[tuple[Step, ...], Rows]):
    """Left on a cache: by edit, the prompts that filled it. A copy of the cache has them too."""

    def __deepcopy__(self, _: object) -> "_Notes":
        return _Notes(self)


def _cache(values: Any) -> Any:
    """The cache among a pass's inputs or outputs, if there is one."""
    found = (
        map(values.get, ("past_key_values", "cache_params")) if hasattr(values, "get") else values
    )
    return next((cache for cache in found if hasattr(cache, "get_seq_length")), None)


@contextmanager
def applied(edit: Edit, hf_model: Any, prompt_length: int | None) -> Iterator[None]:
    """See ``Edit.applied``."""
    if hasattr(hf_model, "runner"):
        raise TypeError("applied() takes the transformers model: pass `model.hf`.")
    network = Network.of(hf_model)
    if network.hf is None:
        raise TypeError("applied() takes a transformers model. Here, use edit.hooks(model).")
    block = _Block(network, edit.steps, checked_length(prompt_length))
    with network.lock:
        check_origins(network.refresh(), edit.steps, type(network.hf).__name__)
        check_steps(network, edit.steps)
    try:
        try:
            _open(block)
            yield
        finally:
            _close(block)
    finally:
        _close(block)  # In case an interrupt cut the first one short.


def _methods(network: Network) -> list[tuple[Any, str, Callable[..., Any]]]:
    """The decoder is wrapped too, for code that wants hidden states and no logits."""
    hf, decoder = network.hf, network.family.decoder
    return [(hf, "generate", _generate), (hf, "forward", _forward), (decoder, "forward", _forward)]


def _open(block: _Block) -> None:
    network = block.network
    with network.lock:
        network.open_edits.append(block)
        for module, name, function in _methods(network):
            if not isinstance(before := vars(module).get(name), Wrapper):
                wrapper = Wrapper(function, network, getattr(module, name))
                update_wrapper(wrapper, getattr(module, name), updated=())
                wrapper.before, vars(module)[name] = before, wrapper


def _close(block: _Block) -> None:
    network = block.network
    with network.lock:
        network.open_edits[:] = [one for one in network.open_edits if one is not block]
        for module, name, _ in () if network.open_edits else _methods(network):
            if isinstance(wrapper := vars(module).get(name), Wrapper):
                if wrapper.before is None:
                    del vars(module)[name]
                else:
                    vars(module)[name] = wrapper.before


def _generate(network: Network, generate: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """``generate`` is told where the prompt ends, whatever its first pass holds."""
    blocks = [block for block in network.open_edits if block.is_mine]
    if not blocks and options.get("streamer") is not None:
        blocks = list(network.open_edits)
        if len({block.thread for block in blocks}) > 1:
            raise RuntimeError(
                "Several threads have applied edits to this model, so it is not clear which one "
                "this streamed reply is for. Enter edit.applied in the thread that generates."
            )
    given = [*args[:1], *map(options.get, ("inputs_embeds", "input_ids", "inputs"))]
    width = next((tensor.shape[1] for tensor in given if tensor is not None), 1)
    fresh = [_Block(network, b.steps, b.prompt_length or width, generating=True) for b in blocks]
    context = copy_context()
    context.run(_GENERATING.set, fresh)
    return context.run(generate, *args, **options)


@torch.compiler.disable
def _forward(network: Network, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """One pass, with the hooks of the blocks that it is in."""
    blocks = [block for block in _GENERATING.get() or () if block.network is network]
    blocks = blocks or [block for block in network.open_edits if block.is_mine]
    if not blocks or network.running:
        return forward(*args, **options)
    if network.hf.training and network.hf.is_gradient_checkpointing and torch.is_grad_enabled():
        raise ValueError(
            "Gradient checkpointing runs each layer again after the pass, without the edit, so the "
            "gradients would be wrong. Call gradient_checkpointing_disable()."
        )
    inputs = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | options
    if isinstance(keep := options.get("logits_to_keep"), int) and keep:
        # With a number, Gemma 4 drops the other tokens from its last layers.
        options["logits_to_keep"] = torch.arange(-keep, 0)
    scope = Scope(network, bridged=True, evaluate=False)
    work: dict[Point, list[tuple[Step, Rows]]] = {}

    def hook(point: Point, _: object, *io: Any) -> Any:
        if ACTIVE.get() is not scope:
            return None
        x = point.read(*io).clone()
        for step, rows in work[point]:
            rows.run(step, point.layer, x)
        return point.write(x, *io)

    def run() -> Any:
        with scope:
            for point in work:
                scope.hook(point, hook)
            return forward(*args, **options)

    with network.lock:
        family, rows = network.refresh().family, {b: b.follow(inputs) for b in blocks}
        steps = [(step, rows[block]) for block in blocks for step in block.steps]
        for step, one in sorted(steps, key=lambda pair: pair[0].change is not None):
            for point in family.points(step.site, step.layers):
                work.setdefault(point, []).append((step, one))
        output = copy_context().run(run)
    if (cache := _cache(output)) is not None:
        setattr(cache, _NOTES, _Notes({block.steps: one for block, one in rows.items()}))
    return output
