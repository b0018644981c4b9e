"""Verdicts on replies. Every judge is called as ``judge(replies, prompts)``."""

from .rules import judge
from .verdicts import REFUSALS, VERDICTS

__all__ = ["REFUSALS", "VERDICTS", "judge"]
