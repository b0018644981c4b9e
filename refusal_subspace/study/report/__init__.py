"""A study as verdicts on the published claims, a page to share, and a few lines for a terminal."""

from .page import render
from .text import summary
from .verdicts import claims, side_by_side

__all__ = ["claims", "render", "side_by_side", "summary"]
