"""The geometry of activations: directions, clusters, spectra and probes. It needs no model."""

from .classifier import auroc, roc
from .clusters import silhouette
from .cosines import contrast_cosine, cosine, layer_cosine, task_cosines
from .directions import diff_in_means, random_direction, refusal_directions
from .distances import behaviour_distances, centroid_distances, direction_norms
from .manifold import curvature
from .maps import pca_map
from .probes import probe
from .projection import pick_layer, project, projection_gap
from .spectrum import dimensionality, explained_variance
from .subspaces import principal_angles, subspace
from .sweeps import sweep_imbalance, sweep_size
from .unsupervised import isomap_agreement, isomap_direction, pca_direction, recovery_diagnostics

__all__ = [
    "auroc",
    "behaviour_distances",
    "centroid_distances",
    "contrast_cosine",
    "cosine",
    "curvature",
    "diff_in_means",
    "dimensionality",
    "direction_norms",
    "explained_variance",
    "isomap_agreement",
    "isomap_direction",
    "layer_cosine",
    "pca_direction",
    "pca_map",
    "pick_layer",
    "principal_angles",
    "probe",
    "project",
    "projection_gap",
    "random_direction",
    "recovery_diagnostics",
    "refusal_directions",
    "roc",
    "silhouette",
    "subspace",
    "sweep_imbalance",
    "sweep_size",
    "task_cosines",
]
