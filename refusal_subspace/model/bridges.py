"""What a ``TransformerBridge`` does to a ``transformers`` model.

A bridge rewires the model in place: each module is replaced by a component that holds it and adds
hook points. Those are slow, and some compute attention themselves, so a call that no hook point is
watching steps around them and runs the modules inside.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

_INSIDE = "_original_component"


class Wire(NamedTuple):
    """``children[name]`` is a bridge ``component``."""

    children: dict[str, Any]
    name: str
    component: Any


def unwrap(module: Any) -> Any:
    """The ``transformers`` module inside a bridge component. Any other module is itself."""
    while (inner := module._modules.get(_INSIDE)) is not None:
        module = inner
    return module


def walk(root: nn.Module) -> tuple[list[Any], list[Wire]]:
    """A model's own modules, and the bridge components that are around some of them."""
    modules, wires = [root], []
    for module in modules:
        for name, child in module._modules.items():
            if child is not None:
                modules.append(unwrap(child))
                if modules[-1] is not child:
                    wires.append(Wire(module._modules, name, child))
    return modules, wires


def parts(wires: list[Wire], modules: list[Any]) -> Iterator[Any]:
    """Every module that the bridge has added, hook points included."""
    seen, waiting = {None, *modules}, [wire.component for wire in wires]
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            waiting += part._modules.values()
            yield part


def wire_hook_points(component: Any) -> None:
    """Granite's blocks attach some hook points in their first pass, which would be after ours."""
    if hasattr(type(component), "_maybe_wire_capture_hooks"):
        component._maybe_wire_capture_hooks()


def build(hf: Any, tokenizer: Any = None, name: str = "model") -> Any:
    """Bridge ``hf``, in place."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    tokenizer = copy.deepcopy(tokenizer)  # A bridge changes its tokenizer.
    # TransformerLens 3 also loads it again, which fails for one that was made in memory.
    on_disk = "name_or_path" in getattr(tokenizer, "init_kwargs", ())
    options = {"hf_config": hf.config, "tokenizer": tokenizer if on_disk else None}
    lens = build_bridge_from_module(hf, type(hf).__name__, model_name=name, **options)
    if not on_disk:
        lens.tokenizer = tokenizer
    for method in ("load_adapter", "add_adapter"):
        setattr(hf, method, partial(_inside_components, hf, method))
    return lens


def _inside_components(hf: Any, method: str, *args: Any, **options: Any) -> Any:
    """PEFT cannot wrap a component, so let it wrap the module inside."""
    wires = walk(hf)[1]
    try:
        for children, name, component in wires:
            children[name] = unwrap(component)
        return getattr(type(hf), method)(hf, *args, **options)
    finally:
        for children, name, component in wires:
            component._modules[_INSIDE], children[name] = unwrap(children[name]), component
