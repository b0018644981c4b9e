"""What a call needs of the user's modules, for as long as it runs and no longer.

Each change is recorded before it is made, so an interrupt at any point leaves it undoable.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from . import bridges
from .families import Point

if TYPE_CHECKING:
    from .network import Network

#: The scope that this thread is in. It is set only in a copied context, so that no exception can
#: leave it set. Hooks do nothing unless it is their own, so other threads never feel them.
ACTIVE: ContextVar["Scope | None"] = ContextVar("scope", default=None)


class Scope:
    """Changes to a network that last for a ``with`` block, which must run in a copied context.

    Args:
        bridged: Run through a bridge's components, not around them.
    """

    def __init__(self, network: "Network", *, bridged: bool, evaluate: bool = True) -> None:
        self._network, self._bridged, self._evaluate = network, bridged, evaluate
        self._undo: list[Callable[[], object]] = []
        #: The prefix tree that attention is to follow, if any.
        self.tree: Any = None

    def __enter__(self) -> "Scope":
        network = self._network
        if network.running:
            raise RuntimeError("A hook or an edit cannot call the model that is running it.")
        network.scope = self
        ACTIVE.set(self)
        try:
            components = [wire.component for wire in network.wires]
            for module in [*network.modules, *components] if self._evaluate else ():
                if module.training:
                    self.set(vars(module), "training", False)
            for children, name, component in network.wires:
                if self._bridged:
                    bridges.wire_hook_points(component)
                else:
                    self.set(children, name, bridges.unwrap(component))
            return self
        except BaseException:
            self.restore()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self.restore()
        finally:
            self.restore()  # In case an interrupt cut the first one short.

    def restore(self) -> None:
        """Undo every change. If this is interrupted, it can be called again."""
        while self._undo:
            self._undo[-1]()
            self._undo.pop()
        self.tree = self._network.scope = None

    def set(self, table: dict[str, Any], key: str, value: Any) -> None:
        """Add or replace an entry of a module's attributes or children."""
        undo = partial(table.__setitem__, key, table[key]) if key in table else None
        self._undo.append(undo or partial(table.pop, key, None))
        table[key] = value

    def hook(self, point: Point, hook: Callable[..., Any]) -> None:
        """Call ``hook(point, module, args, kwargs[, output])`` at a point, after users' hooks."""
        # A component runs its hook points on either side of the module that it holds.
        outside = self._bridged and not point.is_input
        module = point.module if outside else bridges.unwrap(point.module)
        add = module.register_forward_pre_hook if point.is_input else module.register_forward_hook
        bound = partial(hook, point)
        self._undo.append(partial(_remove_hook, module, bound))
        add(bound, with_kwargs=True)


def _remove_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Needs no handle, which an interrupt could lose between adding a hook and recording it."""
    for kind in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = vars(module)[kind]
        for key in [key for key, value in hooks.items() if value is hook]:
            del hooks[key]
            vars(module)[f"{kind}_with_kwargs"].pop(key, None)
