"""Keeping small analyses on one thread.

An analysis alternates thousands of small calls between PyTorch, NumPy and SciPy. Each has its own
pool of threads that spin while they wait, so on a busy machine more threads are many times slower.
"""

from collections.abc import Callable
from functools import cache, wraps
from os.path import realpath
from typing import ParamSpec, TypeVar

import scipy
from threadpoolctl import ThreadpoolController

from ..values import Activations

P = ParamSpec("P")
R = TypeVar("R")
SMALL = 2000

_controller = cache(ThreadpoolController)


@cache
def scipy_pool() -> ThreadpoolController:
    """The threads of the BLAS that comes in SciPy's wheel, as opposed to NumPy's."""
    folder, files = realpath(scipy.__path__[0]), (p["filepath"] for p in _controller().info())
    return _controller().select(filepath=[file for file in files if file.startswith(folder)])


def one_thread_if_small(analysis: Callable[P, R]) -> Callable[P, R]:
    """Run on one thread when no Activations argument has over `SMALL` prompts."""

    @wraps(analysis)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        given = (*args, *kwargs.values())
        if any(isinstance(value, Activations) and len(value) > SMALL for value in given):
            return analysis(*args, **kwargs)
        with _controller().limit(limits=1):
            return analysis(*args, **kwargs)

    return run
