"""Task steering: the gate, the push behind it, fitting, sweeps, and other papers' baselines."""

from .baselines import baseline_edits, safe_constellations
from .fitting import fit_task_steering
from .sweeps import steer_by_layer, tradeoff
from .task_steering import TaskSteering

__all__ = [
    "TaskSteering",
    "baseline_edits",
    "fit_task_steering",
    "safe_constellations",
    "steer_by_layer",
    "tradeoff",
]
