"""Experiments that run the model: labelling, selection, patching, task steering, comparison."""

from .baselines import baseline_edits, safe_constellations
from .comparison import compare, edit_outcomes, steer_by_layer, summarise_outcomes, tradeoff
from .head_effects import HeadEffects
from .labelling import assign_groups, label, label_and_capture, refusal_rates
from .patching import (
    ablate_heads,
    attribute_heads,
    flip_rates,
    head_contributions,
    pair_prompts,
    patch_heads,
    patch_layers,
)
from .scores import kl_divergence, refusal_tokens
from .selection import Selection, score_directions, select_direction
from .selection_rules import apply_selection_rule
from .steering import TaskSteering
from .steering_fit import fit_task_steering

__all__ = [
    "HeadEffects",
    "Selection",
    "TaskSteering",
    "ablate_heads",
    "apply_selection_rule",
    "assign_groups",
    "attribute_heads",
    "baseline_edits",
    "compare",
    "edit_outcomes",
    "fit_task_steering",
    "flip_rates",
    "head_contributions",
    "kl_divergence",
    "label",
    "label_and_capture",
    "pair_prompts",
    "patch_heads",
    "patch_layers",
    "refusal_rates",
    "refusal_tokens",
    "safe_constellations",
    "score_directions",
    "select_direction",
    "steer_by_layer",
    "summarise_outcomes",
    "tradeoff",
]
