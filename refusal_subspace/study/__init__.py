"""The two texts as short scripts of public calls, with their report."""

from .over_refusal import run_study
from .recovery import run_recovery
from .report import claims, side_by_side
from .result import Study
from .run import CAUTIOUS_SYSTEM

__all__ = ["CAUTIOUS_SYSTEM", "Study", "claims", "run_recovery", "run_study", "side_by_side"]
