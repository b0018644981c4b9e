"""The Hugging Face model under a bridge, run without the bridge.

A bridge replaces attention with an eager copy and passes every tensor through hook points. The
shadow is a second tree of module objects over the *same* parameters, with the bridges left out,
our attention in place of the model's, and taps where the bridge's hook points would be. The user's
model is never touched, so no exception can leave it changed.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..values.space import HOOK_SITES
from . import cpu_linear, fused
from .attention import Scores
from .lens import Lens, Tap, Taps

_ATTENTION = "refusal_subspace_tree"
#: Not cuDNN's, which builds a plan for each new shape, and every tree has new shapes.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith("_forward_")]


class Unsupported(Exception):
    """The prefix tree would be wrong for this model."""


class Pass(Protocol):
    """What the shadow asks of the layout that drives it."""

    def enter(self, layer: int, x: Tensor, options: dict[str, Any]) -> Tensor: ...
    def needed(self) -> Tensor | None: ...
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor: ...


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    extras = (mask, *(options.get(name) for name in ("s_aux", "position_bias", "alibi")))
    if any(extra is not None for extra in extras):
        raise Unsupported("its attention has a bias or sinks")
    scores = Scores(options.get("scaling"), options.get("sliding_window"), options.get("softcap"))
    shadow = module.config.shadow()
    shadow.windows.append(scores.window)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return shadow.current.attend(q, k, v, scores)[None], None


def _as_hook(tap: Tap, _: nn.Module, *inputs_and_output: Any) -> Any:
    value = inputs_and_output[-1]
    return tap(value) if isinstance(value, Tensor) else (tap(value[0]), *value[1:])


def _unwrap(module: nn.Module) -> nn.Module:
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    return module


class Shadow:
    """Runs one flat row of tokens through the model."""

    def __init__(self, lens: Lens) -> None:
        from transformers import AttentionInterface

        if lens.hf is None:
            raise Unsupported("it is a HookedTransformer")
        config = lens.hf.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"}:
            raise Unsupported(f"it has layers of kinds {sorted(kinds)}")
        AttentionInterface.register(_ATTENTION, _attention)
        self._n_layers = lens.cfg.n_layers
        self._windowed = "sliding_attention" in kinds or (
            not kinds and bool(getattr(config, "sliding_window", None))
        )
        self._copies: dict[int, Any] = {}
        self._hook_at: dict[tuple[str, int], Callable[..., Any]] = {}
        self.current: Any = None
        self.windows: list[int | None] = []
        self.model = self._copy(lens.hf)
        self._linears = [m for m in self._copies.values() if isinstance(m, cpu_linear.FastLinear)]
        self._wire(lens)

    def _copy(self, module: nn.Module) -> nn.Module:
        module = _unwrap(module)
        if id(module) in self._copies:
            return self._copies[id(module)]
        if cpu_linear.suits(module):
            return self._copies.setdefault(id(module), cpu_linear.FastLinear(module))  # type: ignore[arg-type]
        twin: Any = self._copies.setdefault(id(module), object.__new__(type(module)))
        state = vars(twin)
        state.update(vars(module), training=False, **{name: OrderedDict() for name in _HOOK_TABLES})
        state["_modules"] = {
            n: m if m is None else self._copy(m) for n, m in module._modules.items()
        }
        placed = state.pop("forward", None)
        state["forward"] = fused.forward_of(twin)
        if "_hf_hook" in state:  # accelerate moves inputs and offloaded weights in this wrapper.
            state.update(_old_forward=twin.forward, forward=partial(placed.func, twin))
        if hasattr(state.get("config"), "_attn_implementation"):
            state["config"] = copy.copy(state["config"])
            vars(state["config"]).update(
                _attn_implementation_internal=_ATTENTION,
                _output_attentions=False,
                shadow=lambda: self,
            )
        return twin

    def _wire(self, lens: Lens) -> None:
        """A bridge's ``hook_in`` and ``hook_out`` are its module's input and output."""
        for layer, block in enumerate(lens.module.blocks):
            ours = self._copies[id(_unwrap(block))]
            ours.register_forward_pre_hook(partial(self._enter, layer), with_kwargs=True)
            if (mlp := getattr(ours, "mlp", None)) is not None:
                mlp.forward = partial(self._only_where_needed, mlp.forward)
            owners = {
                id(part._modules[side]): (id(_unwrap(part)), side)
                for part in block.modules()
                for side in ("hook_in", "hook_out")
                if side in part._modules
            }
            for site in HOOK_SITES:
                try:
                    point = lens.point(site, layer)
                except ValueError:
                    continue
                original, side = owners.get(id(point), (0, ""))
                if original not in self._copies:
                    raise Unsupported(f"its {site} is not the input or output of a module")
                module = self._copies[original]
                self._hook_at[site, layer] = (
                    module.register_forward_pre_hook
                    if side == "hook_in"
                    else module.register_forward_hook
                )

    def _enter(self, layer: int, _: nn.Module, args: tuple, options: dict[str, Any]) -> Any:
        x = args[0] if args else options.pop("hidden_states")
        return (self.current.enter(layer, x, options), *args[1:]), options

    def _only_where_needed(
        self, mlp: Callable[..., Any], x: Tensor, *args: Any, **options: Any
    ) -> Any:
        """In the last block that runs, only the tokens that are read need the MLP."""
        index = self.current.needed()
        if index is None or args or options:
            return mlp(x, *args, **options)
        return torch.zeros_like(x).index_copy_(
            1, index.to(x.device), mlp(x[:, index.to(x.device)]).to(x)
        )

    def refresh(self) -> None:
        """Catch up with any change to the weights."""
        # Packing one matrix takes one thread. More than a few at once would take much memory.
        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            list(pool.map(cpu_linear.FastLinear.pack, [m for m in self._linears if m.stale]))

    def __call__(
        self, driver: Pass, taps: Taps, tokens: Tensor, positions: Tensor, keep: Tensor
    ) -> Tensor:
        """The logits of the tokens at ``keep``."""
        self.current, self.windows = driver, []
        with ExitStack() as undo:
            undo.callback(setattr, self, "current", None)
            for where, tap in taps.items():
                undo.enter_context(self._hook_at[where](partial(_as_hook, tap)))
            with sdpa_kernel(_KERNELS):
                logits = self.model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    use_cache=False,
                    logits_to_keep=keep,
                    output_hidden_states=False,
                ).logits[0]
        if len(self.windows) != self._n_layers or self._windowed != any(self.windows):
            raise Unsupported("its attention is not the standard kind")
        return logits
