"""Anything that users call ``prompts``, as one table."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

#: A string, strings, lists of chat messages, a DataFrame or a ``datasets.Dataset``.
Prompts = Any
Message = dict[str, str]


def as_table(prompts: Prompts) -> pd.DataFrame:
    """A table with a ``prompt`` column, indexed by position."""
    if hasattr(prompts, "to_pandas"):
        prompts = prompts.to_pandas()
    if isinstance(prompts, pd.DataFrame):
        if "prompt" not in prompts:
            raise ValueError(
                f"The table has no 'prompt' column, only {list(prompts.columns)}. Rename one, or "
                "frame contents with rs.data.grid."
            )
        return prompts.reset_index(drop=True)
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(
            "prompts must be a string, a list of strings or of chat message lists, a DataFrame "
            f"or one split of a Dataset, not {type(prompts).__name__}."
        )
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    if listed and all(isinstance(item, Mapping) and "role" in item for item in listed):
        listed = [listed]
    table = pd.DataFrame({"prompt": pd.Series(listed, dtype=object)})
    return table.infer_objects()


def as_messages(prompt: Any, row: int) -> list[Message]:
    """One prompt as chat messages."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    messages = list(prompt) if isinstance(prompt, Iterable) else []
    if messages and all(
        isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str)
        for m in messages
    ):
        return [dict(message) for message in messages]
    raise TypeError(
        f"The prompt in row {row} is {prompt!r:.60}, which is neither text nor a list of "
        "{'role': ..., 'content': ...} messages."
    )
