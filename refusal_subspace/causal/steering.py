"""A fitted task steering: a gate, and a push for each task."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import pandas as pd
from torch import Tensor

from ..values import Origin, storage
from ..values.edits import Step, Visit
from ..values.space import Layers, pick_layers
from .gate import Gate, check_budget
from .push import Push
from .routing import RoutedEdit


class TaskSteering(RoutedEdit):
    """The edit that ``fit_task_steering`` returns.

    Attributes:
        gate: Decides which prompts are steered.
        pushes: What is added, by task.
        table: Each candidate that was tried, and how it did on the validation split.
        origin: The model and system prompt that it works with.
    """

    gate: Gate
    pushes: Mapping[str, Push]
    table: pd.DataFrame
    origin: Origin | None

    def __init__(
        self, gate: Gate, pushes: Mapping[str, Push], table: pd.DataFrame, origin: Origin | None
    ) -> None:
        def make_steps(task_of: Callable[[Visit], Tensor]) -> list[Step]:
            def only(number: int) -> Callable[[Visit], Tensor]:
                return lambda visit: task_of(visit) == number

            return [s for n, task in enumerate(gate.tasks) for s in pushes[task].steps(only(n))]

        vars(self).update(gate=gate, pushes=pushes, table=table, origin=origin)
        settings, tensors = self._parts()
        description = (
            f"{', '.join(gate.tasks)} at layers {list(self.layers)}, budget {gate.budget:.0%}"
        )
        digest = storage.digest(settings, *tensors.values())
        super().__init__(gate, make_steps, origin, description, digest)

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
        check_budget(gate.budget, len(gate.calibration))
        pushes = {}
        for task, push in self.pushes.items():
            pushes[task] = replace(push, strength=strength * push.strength)
            if layers is not None:
                at = list(pick_layers(layers, push.available))
                pushes[task] = replace(pushes[task], layers=at, opening_layers=at)
        return TaskSteering(gate, pushes, self.table, self.origin)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        parts: dict[str, Any] = {
            "gate": self.gate,
            **{f"push{n}": self.pushes[t] for n, t in enumerate(self.gate.tasks)},
        }
        flat = {
            f"{name}.{f.name}": getattr(part, f.name)
            for name, part in parts.items()
            for f in fields(part)
        }
        tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
        return {key: value for key, value in flat.items() if key not in tensors}, tensors

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically."""
        settings, tensors = self._parts()
        copies = {
            name: tensor.clone() for name, tensor in tensors.items()
        }  # Some may be one tensor.
        storage.write(
            path,
            "TaskSteering",
            settings,
            origin=self.origin,
            tensors=copies,
            tables={"table": self.table},
        )

    @classmethod
    def load(cls, path: storage.PathLike) -> "TaskSteering":
        """Open a saved folder. It will refuse another model or system prompt."""
        saved = storage.read(path, "TaskSteering")
        parts: dict[str, dict[str, Any]] = {}
        for key, value in {**saved.fields, **saved.tensors}.items():
            name, field = key.split(".")
            parts.setdefault(name, {})[field] = value
        gate = Gate(**parts["gate"])
        pushes = {task: Push(**parts[f"push{n}"]) for n, task in enumerate(gate.tasks)}
        return cls(gate, pushes, saved.tables["table"], saved.origin)
