"""Verdicts on replies. Every judge is called as ``judge(replies, prompts)``."""

from .fidelity import task_fidelity
from .rules import judge
from .verdicts import REFUSALS, VERDICTS

__all__ = ["REFUSALS", "VERDICTS", "judge", "task_fidelity"]
