"""The parts of an edit as JSON and tensors, so that it is saved with no pickle.

Only this library's own ``Record`` classes are ever rebuilt. Their names and fields are therefore
part of the file format.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

_TYPES: dict[str, type] = {}


class NotData(TypeError):
    """Part of an edit is code."""


class Record:
    """A dataclass that holds only numbers, text, tensors, slices, sequences and other records."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("refusal_subspace."):
            _TYPES[cls.__name__] = cls


def flatten(value: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """JSON and the tensors that it names. A record that occurs twice is written once."""
    records: list[dict[str, Any]] = []
    numbers: dict[int, int] = {}
    tensors: dict[str, Tensor] = {}

    def written(part: Any) -> Any:
        if isinstance(part, np.ndarray | np.generic):
            part = part.tolist()
        if part is None or isinstance(part, str | int | float):
            return part
        if isinstance(part, list | tuple | range):
            return [written(item) for item in part]
        if isinstance(part, slice):
            return {"slice": written((part.start, part.stop, part.step))}
        if isinstance(part, Tensor):
            tensors[str(len(tensors))] = part.detach().cpu().clone()
            return {"tensor": str(len(tensors) - 1)}
        if _TYPES.get(type(part).__name__) is not type(part):
            raise NotData(
                "This edit holds your own function, and code is never saved. Save the directions "
                "that it uses instead."
            )
        if id(part) not in numbers:
            values = {f.name: written(getattr(part, f.name)) for f in fields(part)}  # type: ignore[arg-type]
            records.append({"type": type(part).__name__, **values})
            numbers[id(part)] = len(records) - 1
        return {"record": numbers[id(part)]}

    return {"value": written(value), "records": records}, tensors


def rebuild(flat: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    """The reverse of ``flatten``. Sequences come back as tuples."""
    records: list[Any] = []

    def read(part: Any) -> Any:
        match part:
            case list():
                return tuple(map(read, part))
            case {"slice": bounds}:
                return slice(*bounds)
            case {"tensor": name}:
                return tensors[name].clone()
            case {"record": number}:
                return records[number]
        return part

    try:
        for record in flat["records"]:
            values = {name: read(part) for name, part in record.items() if name != "type"}
            records.append(_TYPES[record["type"]](**values))
        return read(flat["value"])
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"This saved edit is damaged, or from a newer version: {error}") from None
