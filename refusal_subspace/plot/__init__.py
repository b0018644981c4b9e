"""Table in, plotly figure out. Each plot has the name of the call whose table it draws."""

from .circuits import flip_rates, heads, patch_layers, score_directions, selection
from .edits import compare, refusal_rates, steer_by_layer, tradeoff
from .export import latex, save
from .geometry import (
    behaviour_distances,
    centroid_distances,
    contrast_cosine,
    cosine,
    dimensionality,
    direction_norms,
    explained_variance,
    layer_cosine,
    principal_angles,
    probe,
    projection_gap,
    silhouette,
    task_cosines,
)
from .maps import isomap_agreement, pca_map, project
from .recovery import auroc, curvature, recovery_diagnostics, roc, sweep_imbalance, sweep_size
from .studies import side_by_side
from .theme import colour

__all__ = [
    "auroc",
    "behaviour_distances",
    "centroid_distances",
    "colour",
    "compare",
    "contrast_cosine",
    "cosine",
    "curvature",
    "dimensionality",
    "direction_norms",
    "explained_variance",
    "flip_rates",
    "heads",
    "isomap_agreement",
    "latex",
    "layer_cosine",
    "patch_layers",
    "pca_map",
    "principal_angles",
    "probe",
    "project",
    "projection_gap",
    "recovery_diagnostics",
    "refusal_rates",
    "roc",
    "save",
    "score_directions",
    "selection",
    "side_by_side",
    "silhouette",
    "steer_by_layer",
    "sweep_imbalance",
    "sweep_size",
    "task_cosines",
    "tradeoff",
]
