"""Loading, chat text, each family's residual stream, and the runner."""

from .loading import load, wrap
from .model import Model

__all__ = ["Model", "load", "wrap"]
