"""Other papers' ways to remove over-refusal, as ordinary edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from .. import geometry
from ..values import Activations, Edit, ablate, ablate_orthogonalised, affine_edit
from ..values.edits import Step, Visit
from ..values.errors import choose, expect
from ..values.linear_edits import on_device
from .gate import Reading
from .routing import FROM_LAST_TOKEN, RoutedEdit

_KEPT, _STEERED = 5, 4


@dataclass(frozen=True, eq=False)
class _NearestCentroid:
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


def safe_constellations(
    acts: Activations, tasks: Sequence[str], *, threshold: float = 0.85, strength: float = 0.5
) -> RoutedEdit:
    """SafeConstellations (Maskey et al. 2025): per-task steering behind a cosine gate.

    Examples:
        >>> rs.safe_constellations(acts, ["sentiment", "translate"])
        RoutedEdit(SafeConstellations on sentiment, translate)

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
    router = _NearestCentroid(everyone, len(names), centroids, threshold, [first])
    placed, key = on_device(torch.stack(centres)), object()

    def remember(x: Tensor, visit: Visit) -> Tensor:
        if visit.read is not None:
            confidence = router.cosines(visit.read([-1])[:, 0]).amax(1)
            visit.memory[key], visit.memory[key, "sizes"] = confidence, {}
            visit.memory[key, "used"] = torch.zeros(len(names), len(confidence))
        return x

    def step(number: int, task_of: Callable[[Visit], Tensor]) -> Step:
        def change(x: Tensor, visit: Visit) -> Tensor:
            sizes = visit.memory[key, "sizes"]
            answered, refused = placed(x.device)[number, :, acts.layers.index(visit.layer)]
            if visit.read is not None and (number, visit.layer) not in sizes:
                last, used = visit.read([-1])[:, 0].float(), visit.memory[key, "used"][number]
                away, near = ((last - centre).norm(dim=-1).cpu() for centre in (answered, refused))
                picked = (near < away) & (used < _STEERED)
                used += picked
                sizes[number, visit.layer] = strength * visit.memory[key] * away * picked
            size = sizes[number, visit.layer].to(x.device)[visit.prompt]
            size = size * (task_of(visit) == number)
            return x + size[:, None] * normalize(answered - refused, dim=0)

        return Step("resid_pre", kept[number], change, FROM_LAST_TOKEN, d_model=acts.d_model)

    def make_steps(task_of: Callable[[Visit], Tensor]) -> list[Step]:
        steps = [step(number, task_of) for number in range(len(names))]
        return [Step("resid_pre", (first,), remember, -1), *steps]

    return RoutedEdit(router, make_steps, acts.origin, f"SafeConstellations on {', '.join(names)}")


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
