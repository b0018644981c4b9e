"""One steering, compared with itself as its settings vary."""

from collections.abc import Iterable, Sequence

import pandas as pd

from .. import judges
from ..causal.comparison import Trial
from ..causal.labelling import JudgeLike
from ..causal.metrics import measure
from ..model import Model
from ..values.errors import expect
from .task_steering import TaskSteering


def tradeoff(
    model: Model,
    labelled: pd.DataFrame,
    steering: TaskSteering,
    *,
    strengths: Sequence[float] = (0.5, 1.0, 1.5),
    budgets: Sequence[float] = (0.02, 0.05, 0.2),
    mixed: int = 24,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """``compare`` for one steering as its strength (1 is as fitted) and its budget vary."""
    expect(steering, TaskSteering, "steering")
    gated = {budget: steering.adjusted(budget=budget) for budget in budgets}
    trial = Trial(model, labelled, mixed, None, judge)
    touched = {budget: trial.touched(edit) for budget, edit in gated.items()}
    widest, rows = max(budgets), []
    plain = trial.outcomes(None, trial.touched(None))
    for strength in strengths:
        # A smaller budget steers a subset of the same prompts, in the same way.
        steered = trial.outcomes(gated[widest].adjusted(strength=strength), touched[widest])
        for budget, among in touched.items():
            outcomes = pd.concat([steered[among], plain[~among]])
            rows.append({"strength": strength, "budget": budget, **measure(outcomes)})
    return pd.DataFrame(rows)


def steer_by_layer(
    model: Model,
    labelled: pd.DataFrame,
    steering: TaskSteering,
    *,
    layers: Iterable[int] | None = None,
    judge: JudgeLike = judges.judge,
) -> pd.DataFrame:
    """Steering at one layer against steering at all of them (the paper's section 4.6).

    A single layer carries the strength of all the fitted layers together, so that the comparison
    is of where the push is given and not of how large it is.
    """
    expect(steering, TaskSteering, "steering")
    tried = steering.layers if layers is None else layers
    edits = {f"layer {n}": steering.adjusted(layers=n) for n in tried}
    edits["all fitted layers"] = steering
    trial = Trial(model, labelled, 0, None, judge)
    touched = trial.touched(steering)
    return pd.DataFrame(
        {"edit": name, "layers": ", ".join(map(str, edit.layers)), "n_layers": len(edit.layers)}
        | measure(trial.outcomes(edit, touched))
        for name, edit in edits.items()
    )
