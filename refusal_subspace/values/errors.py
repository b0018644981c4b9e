"""Errors that say what to do."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class TooFewPrompts(ValueError):
    """A group is too small for what was asked. Studies record this and do all the rest."""


class AnotherRun(FileExistsError, ValueError):
    """A folder holds results that were made from other inputs."""


def choose(value: T, options: Iterable[Any], what: str) -> T:
    """Return ``value`` if it is one of ``options``; otherwise list them, nearest first."""
    options = list(options)
    if value in options:
        return value
    close = difflib.get_close_matches(str(value), map(str, options), n=1)
    hint = f" Did you mean {close[0]!r}?" if close and isinstance(value, str) else ""
    raise ValueError(f"There is no {what} {value!r}.{hint} Choose from {options}.")


def expect(value: object, kind: Any, argument: str) -> None:
    """Catch swapped arguments."""
    if not isinstance(value, kind):
        names = " or ".join(k.__name__ for k in (kind if isinstance(kind, tuple) else (kind,)))
        raise TypeError(
            f"`{argument}` must be {names}, not {type(value).__name__}. "
            "Check the order of the arguments."
        )


def require(count: int, needed: int, group: str, what: str) -> None:
    """Raise ``TooFewPrompts``, naming the group and its count."""
    if count < needed:
        raise TooFewPrompts(f"{what} needs at least {needed} {group}, and there are {count}.")
