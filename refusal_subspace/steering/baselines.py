"""Other papers' ways to remove over-refusal, as ordinary edits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from .. import geometry
from ..values import Activations, Edit, ablate, ablate_orthogonalised, affine_edit
from ..values.edits import FROM_LAST_TOKEN, Change, Context, Gate, Reading, Step, reading_step
from ..values.errors import choose, expect

_KEPT, _STEERED = 5, 4


@dataclass(frozen=True, eq=False)
class CentroidGate(Gate):
    """The task whose centroid is nearest by cosine. The first ``benign`` tasks may be steered."""

    tasks: Sequence[str]
    benign: int
    centroids: Float[Tensor, "task d_model"]
    threshold: float
    layers: Sequence[int]
    positions: Sequence[int] = (-1,)

    def cosines(self, x: Tensor) -> Float[Tensor, "prompt task"]:
        return normalize(x.float().cpu(), dim=-1) @ normalize(self.centroids, dim=-1).T

    def choose(self, reading: Reading) -> Int[Tensor, " prompt"]:
        cosine, task = self.cosines(reading[:, 0, 0]).max(1)
        return torch.where((cosine >= self.threshold) & (task < self.benign), task, -1)

    def explain(self, reading: Reading) -> pd.DataFrame:
        cosine, task = self.cosines(reading[:, 0, 0]).max(1)
        steered = (self.choose(reading) >= 0).numpy()
        reason = np.where(steered, "near a chosen task", "not near a chosen task")
        names = [self.tasks[number] for number in task.tolist()]
        return pd.DataFrame({"steered": steered, "task": names, "reason": reason, "cosine": cosine})


@dataclass(frozen=True, eq=False)
class TowardsCentroid(Change):
    """One layer's push for one task. Its size is set at the prompt's last token."""

    gate: CentroidGate
    task: int
    answered: Float[Tensor, " d_model"]
    refused: Float[Tensor, " d_model"]
    strength: float

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        decision, here = context.decisions[self.gate], (self.task, context.layer)
        if here not in decision.sizes:
            last = context.read([-1])[:, 0].detach().float().cpu()
            away, near = (last - self.answered).norm(dim=-1), (last - self.refused).norm(dim=-1)
            used = sum(size != 0 for (task, _), size in decision.sizes.items() if task == self.task)
            cosine = self.gate.cosines(decision.readings[self.gate.layers[0]][:, 0]).amax(1)
            decision.sizes[here] = self.strength * cosine * away * (near < away) * (used < _STEERED)
        size = decision.sizes[here].to(x.device)[context.prompt, None]
        return x + size * normalize(self.answered - self.refused, dim=0).to(x.device)


def safe_constellations(
    acts: Activations, tasks: Sequence[str], *, threshold: float = 0.85, strength: float = 0.5
) -> Edit:
    """SafeConstellations (Maskey et al. 2025): per-task steering behind a cosine gate.

    Examples:
        >>> rs.safe_constellations(acts, ["sentiment", "translate"])
        Edit(SafeConstellations on sentiment, translate)

    Each task keeps the five layers that best separate its answers from its over-refusals. A prompt
    is steered at up to four of them: those where it lies nearer to the over-refusals. The step is
    ``strength`` x the gate's cosine x the prompt's distance from the answered centroid.
    """
    expect(acts, Activations, "acts")
    choose(acts.site, ["resid_pre"], "site to steer at")
    known = list(acts.column("task").unique())
    names = [choose(task, known, "task") for task in ([tasks] if isinstance(tasks, str) else tasks)]
    centres, kept = [], []
    for task in names:
        sides = [acts.where(task=task, group=group) for group in ("answered", "over_refusal")]
        gap = geometry.diff_in_means(*sides).norms
        values = [side.values.float() for side in sides]
        centres.append(torch.stack([x.mean(0) for x in values]))
        spread = sum((x - x.mean(0)).norm(dim=-1).mean(0) for x in values)
        ranked = (gap / spread).nan_to_num(0).argsort(descending=True)[:_KEPT]
        kept.append(tuple(sorted(acts.layers[i] for i in ranked if gap[i] > 0)))
    first, everyone = min(map(min, kept)), [*names, *(t for t in known if t not in names)]
    centroids = torch.stack([acts.where(task=task).layer(first).mean(0) for task in everyone])
    gate = CentroidGate(everyone, len(names), centroids, threshold, [first])
    steps = [reading_step(gate, acts.origin)]
    for number, layers in enumerate(kept):
        for n in layers:
            answered, refused = centres[number][:, acts.layers.index(n)]
            push = TowardsCentroid(gate, number, answered, refused, strength)
            steps.append(
                Step("resid_pre", (n,), push, FROM_LAST_TOKEN, None, acts.d_model, gate, number)
            )
    return Edit(tuple(steps), f"SafeConstellations on {', '.join(names)}")


def baseline_edits(
    acts: Activations, layer: int, tasks: Sequence[str], *, seed: int = 0
) -> dict[str, Edit]:
    """The six baselines for task steering, fitted on labelled activations, ready for ``compare``.

    Examples:
        >>> list(rs.baseline_edits(acts, 2, ["translate"]))[:2]
        ['global ablation', 'over-refusal ablation']
    """
    expect(acts, Activations, "acts")
    answered, framed = acts.where(group="answered"), acts.where(task=tasks)
    harmful = geometry.diff_in_means(acts.where(group="harmful_refusal"), answered)[layer]
    over = geometry.diff_in_means(
        framed.where(group="over_refusal"), framed.where(group="answered")
    )
    return {
        "global ablation": ablate(harmful),
        "over-refusal ablation": ablate(over[layer]),
        "SafeConstellations": safe_constellations(acts, tasks),
        "orthogonalised ablation": ablate_orthogonalised(over[layer], harmful),
        "affine concept editing": affine_edit(harmful, answered),
        "random direction": ablate(geometry.random_direction(harmful, seed)),
    }
