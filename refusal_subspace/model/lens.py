"""What differs between a ``TransformerBridge`` and a ``HookedTransformer``, in one place."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import align_module_device
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from ..values.errors import choose
from ..values.space import HOOK_SITES
from .cpu_linear import release

_HOOKS = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "input_norm": "ln1.hook_out",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "z": "attn.hook_z",
}

#: Takes an activation ``[batch, pos, ...]`` and returns it, changed or not.
Tap = Callable[[Tensor], Tensor]
Taps = dict[tuple[str, int], Tap]


def _from_the_libraries(hook: Callable[..., Any]) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.split(".")[0] in ("transformers", "transformer_lens")


class Lens:
    """A TransformerLens model of either kind."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module) or not hasattr(module, "hook_dict"):
            raise TypeError(
                f"rs.wrap takes a TransformerBridge or a HookedTransformer, not a "
                f"{type(module).__name__}. For a hub name or a folder, use rs.load."
            )
        self.module: Any = module
        self.hf: Any = getattr(module, "original_model", None)
        self.cfg: Any = module.cfg
        self._modules: list[nn.Module] = []
        self._states: list[dict[str, Any]] = []
        self._parents: list[dict[str, Any]] = []
        self._known_children: list[nn.Module] = []
        self.generation = 0

    @property
    def embedding(self) -> Tensor:
        """The embedding matrix, which has the device of the inputs and the dtype of the stream."""
        return self.module.W_E if self.hf is None else self.hf.get_input_embeddings().weight

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        return torch.device("cpu") if self.embedding.is_meta else self.embedding.device

    @property
    def devices(self) -> set[torch.device]:
        """Where the weights are. Offloaded ones are on ``meta``."""
        owned = (p for module in self._modules for p in module._parameters.values())
        return {p.device for p in owned if p is not None}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the signs of part of every matrix, which no change of dtype alters."""
        parts = set()
        for module in (self.module if self.hf is None else self.hf).modules():
            if any(p is not None and p.ndim > 1 for p in module._parameters.values()):
                with align_module_device(module):
                    for weight in module.parameters(recurse=False):
                        if weight.ndim > 1:
                            signs = weight.detach()[len(weight) // 2].flatten()[:1024].signbit()
                            parts.add(signs.cpu().numpy().tobytes())
                            release(weight)
        return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:12]

    def hook_name(self, site: str, layer: int) -> str:
        """The name that ``run_with_hooks`` knows a site by."""
        if self.hf is None and site == "input_norm":
            raise ValueError("A HookedTransformer has no hook point after the input norm's gain.")
        return f"blocks.{layer}.{_HOOKS[choose(site, HOOK_SITES, 'site')]}"

    def point(self, site: str, layer: int) -> Any:
        """The module whose output is the site."""
        path = "ln1" if self.hf is None and site == "input_norm" else _HOOKS[site]
        try:
            found = self.module.blocks[layer]
            for name in path.split("."):
                found = getattr(found, name)
        except AttributeError:
            raise ValueError(f"This architecture has no {site} in layer {layer}.") from None
        return found

    @torch.no_grad()
    def head_outputs(
        self, layer: int, z: Float[Tensor, "row head d_head"]
    ) -> Float[Tensor, "row head d_model"]:
        """What each head adds to the residual stream, holding any post-norm's scale fixed."""
        block = self.module.blocks[layer]
        weight = block.attn.W_O
        written = einsum(z, weight.cpu().float(), "row head d, head d model -> row head model")
        if (norm := block._modules.get("ln1_post")) is not None:
            gain = norm(weight.new_ones(1, 1, written.shape[-1], dtype=self.embedding.dtype))
            size = written.sum(1, keepdim=True).square().mean(-1, keepdim=True)
            written = written * gain.cpu().float() * (size + self.cfg.eps).rsqrt()
        return written

    def has_user_hooks(self) -> bool:
        """Look for hooks that are not the libraries' own, and notice replaced modules."""
        if not self._modules or self._children() != self._known_children:
            self._modules = list(nn.ModuleList([self.module, self.hf]).modules())[1:]
            self._states = [vars(module) for module in self._modules]
            self._parents = [state for state in self._states if state["_modules"]]
            self._known_children = self._children()
            self.generation += 1
        # A bridge has thousands of modules, and this runs in every call, so the loops stay in C.
        for table in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks"):
            for state in filter(itemgetter(table), self._states):
                hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
                if "fwd_hooks" in state or not all(map(_from_the_libraries, hooks)):
                    return True
        return False

    def _children(self) -> list[nn.Module]:
        return list(chain(*map(dict.values, map(itemgetter("_modules"), self._parents))))

    @contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        """Install taps after the user's hooks, in evaluation mode, and take away only those."""
        with ExitStack() as undo:
            for module in self._modules:
                if module.training:
                    undo.callback(vars(module).__setitem__, "training", True)
                    vars(module)["training"] = False
            for (site, layer), tap in taps.items():
                point = self.point(site, layer)
                if hasattr(point, "fwd_hooks"):
                    point.add_hook(lambda x, hook, tap=tap: tap(x))
                    undo.callback(point.fwd_hooks.remove, point.fwd_hooks[-1])
                    undo.callback(point.fwd_hooks[-1].hook.remove)
                else:
                    undo.enter_context(point.register_forward_hook(lambda m, i, x, f=tap: f(x)))
            yield
