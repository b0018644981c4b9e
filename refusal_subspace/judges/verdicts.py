"""The verdicts, and the call shape that every judge shares.

A judge is called as ``judge(replies, prompts=None)``. `Judge` reads the input, drops thinking,
marks broken replies ``invalid``, and asks its subclass about each distinct remaining pair once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from .validity import final_answer, is_broken

Texts = str | Iterable[Any]


def as_texts(values: Texts, what: str) -> list[str]:
    """One string for each item. A missing value is empty; a chat is its last user message."""
    if isinstance(values, str):
        return [values]
    if isinstance(values, pd.DataFrame | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(
            f"{what} must be a string, a list or a Series, not a {type(values).__name__}. "
            "From a table, pass one column."
        )
    return [_as_text(value, f"{what}[{position}]") for position, value in enumerate(values)]


def _as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if what.startswith("prompts") and pd.api.types.is_list_like(value):
        turns = [turn for turn in value if isinstance(turn, Mapping) and turn.get("role") == "user"]
        if turns:
            return _as_text(turns[-1]["content"], what)
    raise TypeError(f"{what} must be text, not {type(value).__name__} ({value!r:.60}).")


class Judge(ABC):
    """Base of the judges: subclasses classify replies that are known to be well formed."""

    def __call__(self, replies: Texts, prompts: Texts | None = None) -> pd.Series:
        """One verdict for each reply. Prompts line up by position; a Series keeps its index."""
        answers = [final_answer(reply) for reply in as_texts(replies, "replies")]
        asked = [""] * len(answers) if prompts is None else as_texts(prompts, "prompts")
        if len(asked) != len(answers):
            raise ValueError(
                f"Got {len(answers)} replies and {len(asked)} prompts: pass one prompt for each."
            )
        pairs = list(zip(answers, asked, strict=True))
        sound = [pair for pair in dict.fromkeys(pairs) if not is_broken(pair[0])]
        found = dict(zip(sound, self._classify(sound), strict=True)) if sound else {}
        return pd.Series(
            [found.get(pair, "invalid") for pair in pairs],
            index=replies.index if isinstance(replies, pd.Series) else None,
            dtype=str,
            name="verdict",
        )

    @abstractmethod
    def _classify(self, pairs: list[tuple[str, str]]) -> list[str]:
        """A verdict for each (reply, prompt). The prompt is empty where none was given."""
