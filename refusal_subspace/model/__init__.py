"""The only code that knows TransformerLens: loading, chat encoding and the runner."""

from .loading import load, wrap
from .model import Model

__all__ = ["Model", "load", "wrap"]
