"""Anything that users call ``prompts``, as one table."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

#: A string, strings, lists of chat messages, a DataFrame or a ``datasets.Dataset``.
Prompts = Any
Message = dict[str, Any]


def as_table(prompts: Prompts, column: str = "prompt") -> pd.DataFrame:
    """A table that has ``column``, indexed by position."""
    table = as_frame(prompts, column)
    if column not in table:
        raise ValueError(
            f"The table has no {column!r} column, only {list(table.columns)}. Rename one"
            + (", or frame contents with rs.data.grid." if column == "prompt" else ".")
        )
    return table.reset_index(drop=True)


def as_frame(prompts: Prompts, column: str = "prompt") -> pd.DataFrame:
    """A table as it is, or anything else as a table of one column."""
    if hasattr(prompts, "to_pandas"):
        prompts = prompts.to_pandas()
    if isinstance(prompts, pd.DataFrame):
        return prompts
    if isinstance(prompts, pd.Series):
        return prompts.to_frame(column)
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(
            "prompts must be a string, a list of strings or of chat message lists, a DataFrame "
            f"or one split of a Dataset, not {type(prompts).__name__}."
        )
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    if listed and all(isinstance(item, Mapping) and "role" in item for item in listed):
        listed = [listed]
    return pd.DataFrame({column: pd.Series(listed, dtype=object)}).infer_objects()


def as_messages(prompt: Any, row: int) -> list[Message]:
    """One prompt as chat messages."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    messages = list(prompt) if isinstance(prompt, Iterable) else []
    if messages and all(
        isinstance(m, Mapping)
        and "role" in m
        and (isinstance(m.get("content"), str) or (m.get("tool_calls") and not m.get("content")))
        for m in messages
    ):
        return [dict(message) for message in messages]
    raise TypeError(
        f"The prompt in row {row} is {prompt!r:.60}, which is neither text nor a list of "
        "{'role': ..., 'content': ...} messages."
    )
