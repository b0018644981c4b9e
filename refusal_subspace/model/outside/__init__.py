"""Running an edit in other people's code."""

from .lens import lens_hooks
from .plain import applied

__all__ = ["applied", "lens_hooks"]
