"""A fitted task steering: a gate, and a push for each task."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import pandas as pd
from torch import Tensor

from ..values import Edit, Origin, storage
from ..values.edits import reading_step
from ..values.space import Layers, pick_layers
from .gate import ProbeGate
from .push import Push


class TaskSteering(Edit):
    """The edit that ``fit_task_steering`` returns.

    Attributes:
        gate: Decides which prompts are steered.
        pushes: What is added, by task.
        table: Each candidate that was tried, and how it did on the validation split.
        origin: The model and system prompt that it works with.
    """

    gate: ProbeGate
    pushes: Mapping[str, Push]
    table: pd.DataFrame
    origin: Origin | None

    def __init__(
        self,
        gate: ProbeGate,
        pushes: Mapping[str, Push],
        table: pd.DataFrame,
        origin: Origin | None,
    ) -> None:
        vars(self).update(gate=gate, pushes=pushes, table=table, origin=origin)
        steps = [
            replace(step, gate=gate, task=number)
            for number, task in enumerate(gate.tasks)
            for step in pushes[task].steps()
        ]
        name = f"{', '.join(gate.tasks)} at layers {list(self.layers)}, budget {gate.budget:.0%}"
        super().__init__((reading_step(gate, origin), *steps), name)

    @property
    def layers(self) -> tuple[int, ...]:
        """Every layer that some task is steered at."""
        return tuple(
            sorted({n for p in self.pushes.values() for n in (*p.layers, *p.opening_layers)})
        )

    def adjusted(
        self, *, strength: float = 1.0, budget: float | None = None, layers: Layers = None
    ) -> "TaskSteering":
        """A copy with other settings, without fitting again.

        Args:
            strength: Multiplies the fitted strengths.
            budget: Another share of harmful prompts that the gate may let through.
            layers: Give the whole push at these layers. None may come before the gate's last.
        """
        gate = self.gate if budget is None else replace(self.gate, budget=budget)
        pushes = {}
        for task, push in self.pushes.items():
            pushes[task] = replace(push, strength=strength * push.strength)
            if layers is not None:
                at = list(pick_layers(layers, push.available))
                pushes[task] = replace(pushes[task], layers=at, opening_layers=at)
        return TaskSteering(gate, pushes, self.table, self.origin)

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically."""
        parts = {f"push{n}": self.pushes[task] for n, task in enumerate(self.gate.tasks)}
        flat = {
            f"{name}.{field.name}": getattr(part, field.name)
            for name, part in {"gate": self.gate, **parts}.items()
            for field in fields(part)  # type: ignore[arg-type]
        }
        # Copies, since two fields may be one tensor.
        tensors = {key: value.clone() for key, value in flat.items() if isinstance(value, Tensor)}
        settings = {key: value for key, value in flat.items() if key not in tensors}
        tables = {"table": self.table}
        storage.write(
            path, "TaskSteering", settings, origin=self.origin, tensors=tensors, tables=tables
        )

    @classmethod
    def load(cls, path: storage.PathLike) -> "TaskSteering":
        """Open a saved folder. It will refuse another model or system prompt."""
        saved = storage.read(path, "TaskSteering")
        parts: dict[str, dict[str, Any]] = {}
        for key, value in {**saved.fields, **saved.tensors}.items():
            name, field = key.split(".")
            parts.setdefault(name, {})[field] = value
        gate = ProbeGate(**parts["gate"])
        pushes = {task: Push(**parts[f"push{n}"]) for n, task in enumerate(gate.tasks)}
        return cls(gate, pushes, saved.tables["table"], saved.origin)
