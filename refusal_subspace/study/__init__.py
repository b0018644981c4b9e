"""The two texts as short scripts of public calls, with their report."""

from .result import Study

__all__ = ["Study"]
