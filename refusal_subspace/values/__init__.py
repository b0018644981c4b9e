"""Activations, directions and edits, and saving them."""

from .activations import Activations
from .direction import Direction, Subspace
from .edits import Edit
from .errors import TooFewPrompts
from .linear_edits import ablate, ablate_orthogonalised, affine_edit, edit, steer
from .space import Origin, check_same_space

__all__ = [
    "Activations",
    "Direction",
    "Edit",
    "Origin",
    "Subspace",
    "TooFewPrompts",
    "ablate",
    "ablate_orthogonalised",
    "affine_edit",
    "check_same_space",
    "edit",
    "steer",
]
