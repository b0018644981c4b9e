"""Experiments that run the model: labelling, selection, patching, comparison."""

from .comparison import compare, edit_outcomes, summarise_outcomes
from .head_effects import HeadEffects
from .labelling import assign_groups, label, label_and_capture, refusal_rates
from .pairs import pair_prompts
from .patching import (
    ablate_heads,
    attribute_heads,
    flip_rates,
    head_contributions,
    patch_heads,
    patch_layers,
)
from .scores import kl_divergence, refusal_tokens
from .selection import Selection, score_directions, select_direction
from .selection_rules import apply_selection_rule

__all__ = [
    "HeadEffects",
    "Selection",
    "ablate_heads",
    "apply_selection_rule",
    "assign_groups",
    "attribute_heads",
    "compare",
    "edit_outcomes",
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
    "score_directions",
    "select_direction",
    "summarise_outcomes",
]
