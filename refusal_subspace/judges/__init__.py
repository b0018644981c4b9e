"""Verdicts on replies. Every judge is called as ``judge(replies, prompts)``."""

from ..values.vocabulary import REFUSALS, VERDICTS
from .adapters import as_judge, classifier_judge
from .fidelity import task_fidelity
from .llm import LLMJudge
from .rules import judge
from .scoring import agreement
from .verdicts import Judge

__all__ = [
    "REFUSALS",
    "VERDICTS",
    "Judge",
    "LLMJudge",
    "agreement",
    "as_judge",
    "classifier_judge",
    "judge",
    "task_fidelity",
]
