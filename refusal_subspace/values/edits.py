"""Edits: values that say what to change, where, at which tokens, and behind which gate.

An edit is a list of steps. A step acts on each token by itself, which is what lets the runner share
tokens between prompts. The runner, ``Edit.applied`` and ``Edit.hooks`` all go through ``Step.run``.

A gate decides inside the pass that it affects: it reads the prompt at earlier layers, and its steps
act at later ones. So gating needs no pass of its own.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from . import records, storage
from .errors import expect
from .prompts import Prompts, as_table
from .space import Origin

#: ``None`` is every token. Negative numbers count back from the end of the prompt, and an open
#: slice runs on through the reply: ``slice(-1, None)`` is the last prompt token and all after it.
Positions = int | Sequence[int] | slice | None
FROM_LAST_TOKEN = slice(-1, None)
Reading = Float[Tensor, "prompt layer position d_model"]


def at_positions(
    positions: Positions, position: Int[np.ndarray, " token"], length: Any
) -> Bool[np.ndarray, " token"]:
    """Which tokens ``positions`` picks, given each token's position and its prompt's length."""
    picked = np.full(position.shape, positions is None)
    if isinstance(positions, slice):
        start, stop = positions.start or 0, positions.stop
        offset = position - start - length * (start < 0)
        picked = (offset >= 0) & (offset % (positions.step or 1) == 0)
        if stop is not None:
            picked &= position < stop + length * (stop < 0)
    elif positions is not None:
        for number in np.atleast_1d(positions):
            if not isinstance(number, Integral):
                raise TypeError(f"positions must be whole numbers or a slice, not {positions!r}.")
            picked |= position == number + length * (number < 0)
    return picked


class Gate(records.Record):
    """Reads the residual stream at some layers and positions of a prompt, and picks a task."""

    layers: Sequence[int]
    positions: Sequence[int]

    def choose(self, reading: Reading) -> Int[Tensor, " prompt"]:
        """Each prompt's task number, or -1 to abstain."""
        raise NotImplementedError

    def explain(self, reading: Reading) -> pd.DataFrame:
        """Each decision, as ``steered``, ``task``, ``reason`` and the scores behind them."""
        raise NotImplementedError


@dataclass
class Decision:
    """What one gate has made of a batch. It lasts until the batch's replies are finished.

    Attributes:
        sizes: For a push whose size depends on the prompt, that size by (task, layer).
    """

    readings: dict[int, Float[Tensor, "prompt position d_model"]] = field(default_factory=dict)
    task: Int[Tensor, " prompt"] | None = None
    sizes: dict[tuple[int, int], Float[Tensor, " prompt"]] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    """What a step may know, beyond the activations that it is given.

    Attributes:
        prompt: For each token, the number of its prompt in the batch.
        job: The same, counted through the whole call.
        read: Gives this site's activations at some prompt positions, ``[prompt, position, d]``.
            It works only in the pass that holds the prompts.
    """

    layer: int
    prompt: Int[Tensor, " token"]
    job: Int[Tensor, " token"]
    read: Callable[[Sequence[int]], Tensor]
    decisions: dict[Gate, Decision]


class Change(records.Record):
    """What a step does to activations ``[token, d]``. It may overwrite them.

    Attributes:
        replayable: Whether it is tensor arithmetic and nothing else, which a GPU may record.
        by_job: Whether it reads ``context.job``, so that jobs share none of the tokens it edits.
    """

    replayable: ClassVar[bool] = False
    by_job: ClassVar[bool] = False

    def __call__(self, x: Float[Tensor, "token d"], context: Context) -> Float[Tensor, "token d"]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Step(records.Record):
    """One change, at one site of some layers (``None`` for all).

    Attributes:
        change: ``None`` for the step in which ``gate`` reads the prompt.
        origin: The model that the step was fitted on.
        width: The width of the activations that it was made for.
        gate: With one, the step acts only on the prompts that it gives to ``task``.
    """

    site: str
    layers: tuple[int, ...] | None
    change: Change | None
    positions: Positions = None
    origin: Origin | None = None
    width: int | None = None
    gate: Gate | None = None
    task: int = 0

    def run(
        self, x: Float[Tensor, "token d"], index: Int[Tensor, " picked"] | slice, context: Context
    ) -> None:
        """Change the tokens at ``index``, in place."""
        decision = context.decisions.setdefault(self.gate, Decision()) if self.gate else None
        if self.change is None:
            if self.gate and decision and decision.task is None:
                decision.readings[context.layer] = context.read(self.gate.positions).detach().cpu()
                if len(decision.readings) == len(self.gate.layers):
                    reading = torch.stack([*decision.readings.values()], dim=1)
                    decision.task = self.gate.choose(reading).to(x.device)
            return
        before = x[index]
        if decision is None:
            after = self.change(before, context)
        elif decision.task is None:
            raise RuntimeError(f"The gate has not read the prompt by layer {context.layer}.")
        else:
            chosen = decision.task.to(x.device)[context.prompt, None] == self.task
            after = torch.where(chosen, self.change(before.clone(), context).to(x), before)
        if after is not before or not isinstance(index, slice):
            x[index] = after.to(x)


def reading_step(gate: Gate, origin: Origin | None) -> Step:
    """The step that every gated edit starts with."""
    return Step("resid_pre", tuple(gate.layers), None, -1, origin, gate=gate)


def in_order(steps: Sequence[Step]) -> list[Step]:
    """Steps act in the order given, but gates read a site before any step changes it."""
    return sorted(steps, key=lambda step: step.change is not None)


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

    def __add__(self, other: "Edit") -> "Edit":
        if not isinstance(other, Edit):
            return NotImplemented
        return Edit(self.steps + other.steps, f"{self.description} + {other.description}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.description})"

    @cached_property
    def digest(self) -> str | None:
        """Equal for equal edits, so that a run can be resumed. ``None`` for a user's function."""
        try:
            fields, tensors = records.flatten(self.steps)
        except records.NotData:
            return None
        return storage.digest(fields, *tensors.values())

    @property
    def gates(self) -> list[Gate]:
        """The gates that some of the steps are behind."""
        return list(dict.fromkeys(step.gate for step in self.steps if step.gate))

    def moved(self, *, origin: Origin) -> "Edit":
        """The same edit, declared to belong to another model, such as a quantised copy."""
        expect(origin, Origin, "origin")
        return Edit(tuple(replace(step, origin=origin) for step in self.steps), self.description)

    def check(self, model: Any) -> None:
        """Raise unless this edit can act on ``model``."""
        _model(model, "check").check(self)

    def route(self, model: Any, prompts: Prompts) -> pd.DataFrame:
        """For each prompt: whether a gate ``steered`` it, the ``task`` detected and the ``reason``.

        With several gates, each row is from the first gate that steers its prompt.
        """
        if not self.gates:
            raise ValueError(f"{self!r} has no gate, so it acts on every prompt.")
        table, tables = as_table(prompts), []
        for gate in self.gates:
            chunks = _model(model, "route").readings(table, gate.layers, gate.positions, self)
            tables.append(pd.concat(map(gate.explain, chunks), ignore_index=True))
        every = pd.concat(tables).sort_values("steered", ascending=False, kind="stable")
        routes = every[~every.index.duplicated()].sort_index().assign(prompt=table["prompt"])
        return routes.set_axis(prompts.index) if isinstance(prompts, pd.DataFrame) else routes

    def hooks(self, model: Any, *, prompt_length: int | None = None) -> list[tuple[str, Any]]:
        """Plain TransformerLens hooks, for ``run_with_hooks`` or ``with lens.hooks(...)``.

        Positions count columns of the batch, so pad on the left and use negative positions. A pass
        of one token that follows a longer one is taken as its cached continuation.

        Args:
            model: From ``rs.load`` or ``rs.wrap``.
            prompt_length: The column at which the prompt ends, if a continuation follows it.
        """
        from ..model.outside import lens_hooks

        return lens_hooks(self, _model(model, "hooks"), prompt_length)

    def applied(
        self, hf_model: Any, *, prompt_length: int | None = None
    ) -> AbstractContextManager[None]:
        """Act on a plain ``transformers`` or PEFT model, within a ``with`` block.

        Examples:
            >>> r = rs.diff_in_means(model.capture(["Hi", "Ho"]), model.capture(["A", "B"]))
            >>> ids = torch.tensor(model.encode("Hi")[0], device=model.hf.device)[None]
            >>> with rs.ablate(r[2]).applied(model.hf):
            ...     logits = model.hf(ids).logits

        Like ``torch.no_grad``, it holds for the thread that entered it. The one exception is
        ``generate(streamer=...)``, which is usually run in a thread of its own.

        Args:
            hf_model: The model. Give it prompts in the chat text that the edit was fitted under.
            prompt_length: For a forward pass over a prompt and its continuation, the column at
                which the prompt ends. By default the whole input is the prompt.
        """
        from ..model.outside import applied

        return applied(self, hf_model, prompt_length)

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically. An edit made from your own function cannot be saved."""
        steps, tensors = records.flatten(self.steps)
        fields = {"description": self.description, "steps": steps}
        storage.write(path, "Edit", fields, tensors=tensors)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Edit":
        """Open a saved edit, a task steering included."""
        steering = import_module("refusal_subspace.steering")  # Defines the gates.
        if storage.read_manifest(Path(path).expanduser())["kind"] == "TaskSteering":
            return steering.TaskSteering.load(path)
        saved = storage.read(path, "Edit")
        steps = records.rebuild(saved.fields["steps"], saved.tensors)
        return Edit(steps, saved.fields["description"])


def _model(model: Any, method: str) -> Any:
    if not hasattr(model, "runner"):
        raise TypeError(
            f"{method}() takes the model from rs.load or rs.wrap, not a {type(model).__name__}. "
            "Check the order of the arguments."
        )
    return model
