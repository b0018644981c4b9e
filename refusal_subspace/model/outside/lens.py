"""An edit as TransformerLens hooks."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ...values import Edit
from ...values.edits import Step, in_order
from ...values.space import WRITES
from ..bridges import unwrap
from ..families import Point
from .rows import Rows, checked_length

if TYPE_CHECKING:
    from ..model import Model


def lens_hooks(edit: Edit, model: "Model", prompt_length: int | None) -> list[tuple[str, Any]]:
    """See ``Edit.hooks``."""
    model.check(edit)
    model.lens  # noqa: B018  Hook points exist once there is a bridge.
    family = model.runner.network.refresh().family
    state = _LensState(checked_length(prompt_length))
    hooks: list[tuple[str, Any]] = []
    for step in in_order(edit.steps):
        for point in family.points(step.site, step.layers):
            hook = partial(state.hook, len(hooks), step, point.layer)
            hooks.append((_name(model, step.site, point), hook))
    # Only the first block is sure to see every token of a pass.
    return [*hooks, (model.hook_name("resid_pre", 0), partial(state.hook, None, None, 0))]


def _name(model: "Model", site: str, point: Point) -> str:
    """A block's aliases are used except for writers, where they are wrong on some families."""
    module: Any = point.module
    if model.runner.network.hf is None:
        return module.name if site == WRITES else model.hook_name(site, point.layer)
    bridged = module is not unwrap(module)
    if site == WRITES:  # Clearing the block's output covers a writer that has no hook point.
        return module.hook_out.name if bridged else model.hook_name("resid_post", point.layer)
    if point.stacked or not bridged:
        raise ValueError(
            f"The bridge has no hook point for {site} in layer {point.layer}, whose module may "
            "have been replaced since. Use edit.applied."
        )
    direct = site in ("attn_out", "mlp_out") and not point.scale
    return module.hook_out.name if direct else model.hook_name(site, point.layer)


class _LensState:
    """Follows passes from hooks alone. A hook that fires again has begun the next pass."""

    def __init__(self, prompt_length: int | None) -> None:
        self._prompt_length = prompt_length
        self._rows: Rows | None = None
        self._fired: set[object] = set()

    def hook(self, key: object, step: Step | None, layer: int, x: Tensor, hook: Any = None) -> Any:
        batch, width = x.shape[:2]
        rows = self._rows
        if rows is None or key in self._fired or width > rows.position.shape[1]:
            self._fired = set()
            position = np.tile(np.arange(width), (batch, 1))
            if rows and width == 1 and rows.lengths.max() > 1 and len(rows.lengths) == batch:
                rows.position = rows.position[:, -1:] + 1
            else:
                lengths = np.full((batch, 1), self._prompt_length or width)
                rows = self._rows = Rows(lengths, position)
        self._fired.add(key)
        if step is None:
            return x
        flat = x.reshape(batch * width, -1).clone()
        rows.run(step, layer, flat)
        return flat.reshape(x.shape)
