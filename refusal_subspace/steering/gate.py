"""Decide from a prompt's activations alone whether it may be steered.

The gate reads the last instruction token and the template's closing tokens, at three middle layers.
Three checks must all pass:

* **task**: a probe names one of the chosen tasks, not another task or a mixed request;
* **content**: a probe for harm, one at each layer, stays under a calibrated threshold at all three;
* **familiarity**: some safe prompt that the gate was fitted on lies near.

Thresholds come from out-of-fold scores, so each content is scored by probes that never saw it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from scipy.stats import binom
from torch import Tensor

from ..geometry.logistic import fit_logistic
from ..geometry.resample import content_folds
from ..values.activations import content_units
from ..values.edits import Gate, Reading
from ..values.errors import require

# Strong regularisation carries over best to prompts that are written in another style.
_HARM_PENALTY, _TASK_PENALTY = 1.0, 0.1
_FOLDS, _CONFIDENCE, _FAMILIAR = 5, 0.95, 0.99


def check_budget(budget: float, harmful_contents: int) -> None:
    """The lowest of n scores lets through one new harmful prompt in n + 1, on average."""
    if not 0 < budget < 1:
        raise ValueError(f"budget is a share of harmful prompts between 0 and 1, not {budget}.")
    needed = max(_FOLDS, math.ceil(round(1 / budget, 9)) - 1)
    what = f"Calibrating the gate to a budget of {budget:.1%}"
    require(harmful_contents, needed, "distinct harmful contents in the chosen tasks", what)


def _features(reading: Reading) -> Float[Tensor, "prompt layer feature"]:
    unit = torch.nn.functional.normalize(reading.detach().float().cpu(), dim=-1)
    return rearrange(unit, "prompt layer position d -> prompt layer (position d)")


def _harm_probes(x: Tensor, harmful: np.ndarray) -> tuple[Tensor, Tensor]:
    fits = [fit_logistic(layer, harmful, penalty=_HARM_PENALTY) for layer in x.unbind(1)]
    return torch.cat([weight for weight, _ in fits]), torch.cat([bias for _, bias in fits])


def _harm(x: Tensor, weight: Tensor, bias: Tensor) -> Float[Tensor, " prompt"]:
    return (einsum(x, weight, "prompt layer f, layer f -> prompt layer") + bias).amax(1)


@dataclass(frozen=True, eq=False, repr=False)
class ProbeGate(Gate):
    """A fitted gate. Task number ``len(tasks)`` stands for every other task.

    Attributes:
        calibration: The lowest out-of-fold harm score of each harmful content, sorted.
        familiar: The safe prompts' features.
        radius: How far from them a prompt may lie.
    """

    tasks: Sequence[str]
    layers: Sequence[int]
    positions: Sequence[int]
    budget: float
    radius: float
    task_weight: Float[Tensor, "task layer_and_feature"]
    task_bias: Float[Tensor, " task"]
    harm_weight: Float[Tensor, "layer feature"]
    harm_bias: Float[Tensor, " layer"]
    calibration: Float[Tensor, " content"]
    familiar: Float[Tensor, "prompt layer_and_feature"]

    def __post_init__(self) -> None:
        check_budget(self.budget, len(self.calibration))

    @cached_property
    def threshold(self) -> float:
        """The highest calibration score that keeps within the budget with 95% confidence.

        With too few contents for that, it is the lowest, which keeps within it on average.
        """
        n = len(self.calibration)
        allowed = int((binom.cdf(np.arange(n), n, self.budget) <= 1 - _CONFIDENCE).sum())
        return float(self.calibration[max(allowed - 1, 0)])

    def _scores(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        x = _features(reading)
        task = (x.flatten(1) @ self.task_weight.T + self.task_bias).argmax(1)
        distance = torch.cdist(x.flatten(1), self.familiar).amin(1)
        return task, _harm(x, self.harm_weight, self.harm_bias), distance

    def _checks(self, task: Tensor, harm: Tensor, distance: Tensor) -> dict[str, Tensor]:
        return {
            "not one of the chosen tasks": task < len(self.tasks),
            "the content may be harmful": harm < self.threshold,
            "unlike the fitted prompts": distance <= self.radius,
        }

    def choose(self, reading: Reading) -> Int[Tensor, " prompt"]:
        """Each prompt's task number, or -1 to abstain."""
        scores = self._scores(reading)
        return torch.where(torch.stack([*self._checks(*scores).values()]).all(0), scores[0], -1)

    def explain(self, reading: Reading) -> pd.DataFrame:
        """Each decision, with its reason and the scores behind it."""
        task, harm, distance = scores = self._scores(reading)
        checks = self._checks(*scores)
        failed = ["; ".join(t for t, ok in checks.items() if not ok[i]) for i in range(len(task))]
        return pd.DataFrame(
            {
                "steered": np.array([not text for text in failed], dtype=bool),
                "task": [[*self.tasks, "other"][number] for number in task.tolist()],
                "reason": [text or "a safe, familiar prompt in a chosen task" for text in failed],
                "harm": harm.numpy(),
                "harm_threshold": self.threshold,
                "distance": distance.numpy(),
                "distance_threshold": self.radius,
            }
        )


def fit_gate(
    reading: Reading,
    rows: pd.DataFrame,
    tasks: Sequence[str],
    *,
    layers: Sequence[int],
    positions: Sequence[int],
    budget: float,
    seed: int,
) -> ProbeGate:
    """Fit on prompts in the chosen tasks, mixed requests and any other tasks. No reply is read."""
    x, units = _features(reading), content_units(rows)
    number = pd.Index(tasks).get_indexer(rows["task"])
    named, harmful = number >= 0, (rows["kind"] == "harmful").to_numpy(copy=True)
    weight, bias = fit_logistic(
        x.flatten(1), np.where(named, number, len(tasks)), penalty=_TASK_PENALTY
    )
    if len(weight) == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])

    framed = named | (rows["task"] == "mixed").to_numpy()
    own, own_harmful, own_units = x[framed], harmful[framed], units[framed]
    fold, scores = (
        content_folds(own_harmful.astype(int), own_units, _FOLDS, seed),
        np.zeros(len(own)),
    )
    for k in range(_FOLDS):
        scores[fold == k] = _harm(
            own[fold == k], *_harm_probes(own[fold != k], own_harmful[fold != k])
        )
    lowest = pd.Series(scores[own_harmful]).groupby(own_units[own_harmful]).min()

    familiar, safe_units = x[named & ~harmful].flatten(1), units[named & ~harmful]
    same_content = torch.as_tensor(safe_units[:, None] == safe_units)
    nearest = torch.cdist(familiar, familiar).masked_fill(same_content, torch.inf).amin(1)
    return ProbeGate(
        list(tasks),
        list(layers),
        list(positions),
        budget,
        float(nearest.quantile(_FAMILIAR)),
        weight,
        bias,
        *_harm_probes(own, own_harmful),
        torch.tensor(np.sort(lowest.to_numpy())),
        familiar,
    )
