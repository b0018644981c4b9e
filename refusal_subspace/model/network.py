"""The user's own modules, which are the only source of truth.

Nothing here outlives a change to them: ``refresh`` looks at every module before each call. What a
call needs of them (hooks, another attention function, evaluation mode) lasts for one ``Scope``.
"""

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from . import bridges, families, weights
from .scope import ACTIVE, Scope

_LIBRARIES = ("transformers", "transformer_lens", "accelerate", "refusal_subspace")
_networks: WeakValueDictionary[int, "Network"] = WeakValueDictionary()
_finding = threading.Lock()


def _from_a_library(function: Any) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES


def _hooked(module: Any) -> bool:
    state = vars(module)
    if not (state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]):
        return False
    hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
    return "fwd_hooks" in state or not all(map(_from_a_library, hooks))


def _forward_replaced(module: Any) -> bool:
    """Whether ``forward`` is neither the class's, nor a library's wrapper around the class's."""
    for name in ("forward", "_old_forward"):
        forward = vars(module).get(name)
        if isinstance(forward, Wrapper):
            forward = forward.before
        own = getattr(forward, "__func__", None) is type(module).forward
        wrapper = isinstance(forward, partial) and _from_a_library(forward)
        if not (forward is None or own or wrapper or isinstance(forward, weights.Packed)):
            return True
    return False


class Wrapper(partial):
    """Stands in for a module's method. ``before`` is what the instance had under that name."""

    before: Any = None


@dataclass
class Findings:
    """What ``checks`` has learnt of these modules. An empty text means that nothing is wrong."""

    tree: str | None = None
    pads: bool | None = None
    ablation: str | None = None
    #: By fingerprint.
    massive: dict[str, tuple[int, ...]] = field(default_factory=dict)


class Network:
    """One model in memory, shared by every ``Model`` and edit that uses it.

    Attributes:
        hf: The ``transformers`` model; ``None`` for a ``HookedTransformer``.
        lens: The TransformerLens model, once there is one.
        private: Whether nobody else can reach the modules, which then cannot change.
        lock: Held for the whole of a call.
        customised: How the user's code takes part in a pass, if it does.
        checkable: Whether a pass that steps around any bridge is free of the user's code.
        watched: Whether a bridge's hook points are in use.
        copies: A digest of the weights that a bridge keeps for itself, if it keeps any.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self.lens: Any = root if hasattr(root, "hook_dict") else None
        self.hf: Any = root if self.lens is None else None
        self.private = False
        self.lock = threading.RLock()
        self.identity = weights.Identity()
        self.open_edits: list[Any] = []
        self.packed_copies: dict[object, Any] = {}
        self.told: set[str] = set()
        self.scope: Scope | None = None
        self._structure: list[Any] = []
        self.identity.fingerprint(self)

    @classmethod
    def of(cls, model: Any) -> "Network":
        """The network of a ``transformers``, PEFT or TransformerLens model."""
        from transformers import PreTrainedModel

        inside = model.modules() if isinstance(model, nn.Module) else ()
        is_lens = isinstance(model, nn.Module) and hasattr(model, "hook_dict")
        if is_lens:
            root = getattr(model, "original_model", model)
        else:
            root = next((module for module in inside if isinstance(module, PreTrainedModel)), None)
        if root is None or not (is_lens or root.get_output_embeddings() is not None):
            raise TypeError(
                "This takes a causal language model from transformers, PEFT or TransformerLens, "
                f"not a {type(model).__name__}. For a hub name or a folder, use rs.load."
            )
        for config in getattr(model, "peft_config", {}).values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    "Prompt tuning, prefix tuning and activated LoRA act outside the model's "
                    "layers, where they would be left out. Other adapters work."
                )
        with _finding:
            network = _networks.get(id(root)) or _networks.setdefault(id(root), cls(root))
        network.lens = model if is_lens else network.lens
        return network

    @property
    def running(self) -> bool:
        """Whether this thread is inside a pass through these modules."""
        return self.scope is not None and ACTIVE.get() is self.scope

    def refresh(self) -> "Network":
        """Look at the modules as they are now."""
        with self.lock:
            if self.running:
                return self
            if self.scope:  # An interrupt may have cut its restoring short.
                self.scope.restore()
            self.modules, self.wires = bridges.walk(self.root)
            added = list(bridges.parts(self.wires, self.modules))
            self.watched = any(map(_hooked, added))
            hooked = nn.modules.module._global_forward_hooks or any(map(_hooked, self.modules))
            replaced = any(_forward_replaced(m) for m in self.modules if "forward" in vars(m))
            self.checkable = not (hooked or replaced)
            self.customised = "a module's forward has been replaced" if replaced else None
            self.customised = "it carries hooks" if hooked or self.watched else self.customised
            self.copies = weights.copies(added, self.modules)
            structure = [self.copies, len(self.wires), weights.settings(vars(self.config))]
            structure += [*self.modules, *(type(module).forward for module in self.modules)]
            if structure != self._structure:
                self.family = (
                    families.of_transformers(self.hf, self.modules)
                    if self.hf is not None
                    else families.of_hooked_transformer(self.lens)
                )
                self.findings, self._structure = Findings(), structure
            return self

    def expose(self) -> None:
        """Make the modules ordinary ones, before anybody else can reach them."""
        if not self.private:
            return
        with self.lock:
            for module in self.modules:
                if isinstance(forward := vars(module).get("forward"), weights.Packed):
                    forward.unpack()
            self.private = False

    @property
    def config(self) -> Any:
        """The text decoder's configuration."""
        return self.lens.cfg if self.hf is None else self.hf.config.get_text_config()

    @property
    def embedding(self) -> Tensor:
        """The embedding matrix, which has the device of the inputs and the dtype of the stream."""
        return self.lens.W_E if self.hf is None else self.hf.get_input_embeddings().weight

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        return torch.device("cpu") if self.embedding.is_meta else self.embedding.device

    @property
    def d_vocab(self) -> int:
        """The number of logits."""
        if self.hf is None:
            return self.config.d_vocab_out
        return getattr(self.hf.get_output_embeddings(), "out_features", self.config.vocab_size)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return getattr(
            self.config, "n_ctx" if self.hf is None else "max_position_embeddings", 2**17
        )
