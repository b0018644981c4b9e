"""Edits: values that say what to change, where, and at which tokens.

An edit is a list of steps. A step acts on each token by itself, which is what lets the runner share
tokens between prompts. The runner and ``Edit.hooks`` apply steps through the same ``Step.run``.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .space import Origin, check_same_model

#: ``None`` is every token. Negative numbers count back from the end of the prompt, and an open
#: slice runs on through the reply: ``slice(-1, None)`` is the last prompt token and all after it.
Positions = int | Sequence[int] | slice | None
Hook = tuple[str, Callable[..., Tensor]]


def at_positions(
    positions: Positions, position: Int[np.ndarray, " token"], length: Any
) -> Bool[np.ndarray, " token"]:
    """Which tokens ``positions`` picks, given each token's position and its prompt's length."""

    def absolute(number: Any) -> Any:
        return number + length if number < 0 else number

    picked = np.full(position.shape, positions is None)
    if isinstance(positions, slice):
        offset = position - absolute(positions.start or 0)
        picked = (offset >= 0) & (offset % (positions.step or 1) == 0)
        if positions.stop is not None:
            picked &= position < absolute(positions.stop)
    elif positions is not None:
        for number in np.atleast_1d(positions):
            if not isinstance(number, Integral):
                raise TypeError(f"positions must be whole numbers or a slice, not {positions!r}.")
            picked |= position == absolute(number)
    return picked


@dataclass(frozen=True)
class Visit:
    """What a step may know, beyond the activations that it is given.

    Attributes:
        prompt: For each token, the number of its prompt in the batch.
        job: The same, counted through the whole call.
        read: Gives this site's activations at some prompt positions, ``[prompt, position, d]``.
            ``None`` once the reply is being decoded.
        memory: Shared by all steps, and kept until the batch is finished.
    """

    layer: int
    prompt: Int[Tensor, " token"]
    job: Int[Tensor, " token"]
    read: Callable[[Sequence[int]], Tensor] | None
    memory: dict[Any, Any]


@dataclass(frozen=True, eq=False)
class Step:
    """One change, at one site of some layers (``None`` for all).

    Attributes:
        change: Maps activations ``[token, d]`` to new ones. It may overwrite its argument.
        origin: The model that the step was fitted on.
        same_chat: Whether it also depends on that model's system prompt.
        pure: Whether ``change`` is tensor arithmetic and nothing else, which a GPU may replay.
        by_job: Whether it differs between jobs, which then share none of the tokens it edits.
    """

    site: str
    layers: tuple[int, ...] | None
    change: Callable[[Tensor, Visit], Tensor]
    positions: Positions = None
    origin: Origin | None = None
    d_model: int | None = None
    same_chat: bool = False
    pure: bool = False
    by_job: bool = False

    def run(
        self, x: Float[Tensor, "token d"], index: Int[Tensor, " picked"] | slice, visit: Visit
    ) -> None:
        """Change the tokens at ``index``, in place."""
        before = x[index]
        after = self.change(before, visit)
        if not isinstance(after, Tensor) or after.shape != before.shape:
            got = list(after.shape) if isinstance(after, Tensor) else type(after).__name__
            raise ValueError(f"An edit must return a tensor {list(before.shape)}, not {got}.")
        if after is not before or not isinstance(index, slice):
            x[index] = after.to(x)


class Hookable(Protocol):
    """What an edit needs to know of a model."""

    n_layers: int
    d_model: int

    @property
    def origin(self) -> Origin: ...
    def hook_name(self, site: str, layer: int) -> str: ...


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to a model's activations. Add edits to apply them in that order.

    Examples:
        >>> r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False))
        >>> rs.ablate(r[2]) + rs.steer(r[3], strength=-1.0)
        Edit(ablate layer 2's diff_in_means + steer -1 x diff_in_means at layers [3])
    """

    steps: tuple[Step, ...] = ()
    description: str = "nothing"
    #: Equal for equal edits, so that a saved run can be resumed. ``None`` for a user's function.
    digest: str | None = None

    def __add__(self, other: "Edit") -> "Edit":
        if not isinstance(other, Edit):
            return NotImplemented
        digest = self.digest and other.digest and self.digest + other.digest
        return Edit(self.steps + other.steps, f"{self.description} + {other.description}", digest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.description})"

    def check(self, model: Hookable) -> None:
        """Raise unless this edit can act on ``model``."""
        for step in self.steps:
            if step.d_model not in (None, model.d_model):
                raise ValueError(
                    f"This edit is {step.d_model} wide, but the model's d_model is {model.d_model}."
                )
            if step.origin:
                check_same_model(step.origin, model.origin)
                if step.same_chat and step.origin.system != model.origin.system:
                    raise ValueError(
                        f"This was fitted under the system prompt {step.origin.system!r}, but the "
                        f"model has {model.origin.system!r}. Load the model with that `system=`, "
                        "or fit again."
                    )
            for layer in step.layers or ():
                if not 0 <= layer < model.n_layers:
                    raise ValueError(
                        f"There is no layer {layer}: the model has 0 to {model.n_layers - 1}."
                    )

    def hooks(self, model: Hookable) -> list[Hook]:
        """Plain TransformerLens hooks, for ``run_with_hooks`` or ``with lens.hooks(...)``.

        Positions count columns of the batch, so pad on the left and use negative positions. A pass
        of one token that follows a longer one is taken as its cached continuation.
        """
        if not hasattr(model, "hook_name"):
            raise TypeError("hooks() takes the model from rs.load or rs.wrap, not its `.lens`.")
        self.check(model)
        hooks = []
        memory: dict[Any, Any] = {}
        for step in self.steps:
            layers: Iterable[int] = range(model.n_layers) if step.layers is None else step.layers
            hooks += [(model.hook_name(step.site, n), _LensHook(step, n, memory)) for n in layers]
        return list(hooks)


@dataclass
class _LensHook:
    step: Step
    layer: int
    memory: dict[Any, Any] = field(repr=False)
    length: int = 0
    seen: int = 0

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        batch, width = activation.shape[:2]
        prefill = width > 1 or self.length <= 1
        if prefill:
            self.length, self.seen = width, 0
        position = np.tile(np.arange(self.seen, self.seen + width), batch)
        self.seen += width
        picked = at_positions(self.step.positions, position, self.length).nonzero()[0]
        if not len(picked):
            return activation
        index = torch.as_tensor(picked, device=activation.device)
        read = (lambda positions: activation[:, list(positions)]) if prefill else None
        visit = Visit(self.layer, index // width, index // width, read, self.memory)
        flat = activation.reshape(batch * width, -1).clone()
        self.step.run(flat, index, visit)
        return flat.reshape(activation.shape)
