"""Saving values: a folder of safetensors, Parquet and one JSON manifest.

The manifest names the data files and is replaced last, atomically. A save that is killed or runs
out of disk therefore leaves the earlier value whole. ``docs/formats.md`` has the format.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .space import Origin

FORMAT = 2
MANIFEST = "manifest.json"
_LIBRARIES = ("refusal-subspace", "transformer-lens", "transformers", "torch", "scikit-learn")
_OURS = re.compile(r"rs-[0-9a-f]{12}\..+")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    """What a folder holds. Tensors are memory-mapped."""

    fields: dict[str, Any]
    origin: Origin | None
    tensors: dict[str, Tensor]
    tables: dict[str, pd.DataFrame]


def versions() -> dict[str, str]:
    """The versions needed to repeat a result."""
    return {name: version(name) for name in _LIBRARIES}


def digest(*parts: object) -> str:
    """A short hash of arrays and tables by their contents, and of anything else by its ``repr``."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor | np.ndarray):
            total.update(np.ascontiguousarray(part).tobytes())
        else:
            total.update((part.to_csv() if isinstance(part, pd.DataFrame) else repr(part)).encode())
        total.update(b"\0")
    return total.hexdigest()[:16]


def is_main_process() -> bool:
    """Under ``torchrun`` or ``accelerate launch``, only rank 0 writes."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def no_writer() -> Iterator[None]:
    """Among several processes, read only once rank 0 has written, and before it writes again."""
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    wait = torch.distributed.barrier if several else lambda: None
    wait()
    yield
    wait()


def to_json(value: object) -> str:
    """JSON, with NumPy's numbers as plain ones."""
    return json.dumps(value, indent=1, default=np.generic.item)


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Parquet has one type a column, so a column that mixes types is saved as text."""
    columns = (name for name, dtype in table.dtypes.items() if dtype == np.dtype(object))
    mixed = [
        n
        for n in columns
        if infer_dtype(table[n]).startswith("mixed") and table[n].dropna().map(type).eq(str).any()
    ]
    return table.assign(**{name: table[name].map(str, na_action="ignore") for name in mixed})


def new_name(suffix: str) -> str:
    """A file name that no manifest refers to yet."""
    return f"rs-{uuid.uuid4().hex[:12]}.{suffix}"


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Replace ``path`` atomically."""
    draft = path.with_name(new_name("tmp"))
    try:
        draft.write_text(text, encoding="utf-8")
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_manifest(folder: Path, kind: str | None = None) -> dict[str, Any]:
    """The manifest of a saved ``kind``, or an error that says what is there instead."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        found, number = manifest["kind"], manifest["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"{folder} holds no saved {kind or 'value'}: no {MANIFEST}."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is truncated, or not ours: {error}") from None
    if number > FORMAT:
        raise ValueError(
            f"{folder} is in format {number}, newer than the format {FORMAT} that this version "
            "reads. Upgrade refusal-subspace."
        )
    if kind not in (None, found):
        raise ValueError(f"{folder} holds a saved {found}, not a {kind}. Name another folder.")
    return manifest


def claim(folder: Path, kind: str) -> dict[str, Any] | None:
    """Check that ``folder`` is new, empty or holds a ``kind``, and return any manifest."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder, kind)
    if folder.is_file() or any(not _OURS.fullmatch(p.name) for p in folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} holds something else. Name a new or empty folder.")
    return None


def write(
    path: PathLike,
    kind: str,
    fields: Mapping[str, Any],
    *,
    origin: Origin | None = None,
    tensors: Mapping[str, Tensor] | str | None = None,
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> None:
    """Save one value. ``tensors`` may name a safetensors file that is already in the folder."""
    folder = Path(path).expanduser()
    if is_main_process():
        claim(folder, kind)
        folder.mkdir(parents=True, exist_ok=True)
        manifest: dict[str, Any] = {
            "kind": kind,
            "format": FORMAT,
            "versions": versions(),
            "origin": origin and asdict(origin),
            "fields": fields,
            "tensors": new_name("safetensors") if isinstance(tensors, Mapping) else tensors,
            "tables": {name: new_name("parquet") for name in tables or {}},
        }
        try:
            if isinstance(tensors, Mapping):
                packed = {name: t.detach().cpu().contiguous() for name, t in tensors.items()}
                save_file(packed, folder / manifest["tensors"])
                _sync(folder / manifest["tensors"])
            for name, table in (tables or {}).items():
                # With no columns, only a stored index keeps the number of rows.
                _storable(table).to_parquet(
                    folder / manifest["tables"][name], index=table.empty or None
                )
                _sync(folder / manifest["tables"][name])
            write_text(folder / MANIFEST, to_json(manifest))
        except SafetensorError as error:
            raise OSError(f"Could not write to {folder}: {error}") from error
        finally:
            _sweep(folder, kind, keep=tensors if isinstance(tensors, str) else None)


def _sweep(folder: Path, kind: str, keep: str | None) -> None:
    """Delete our own files that the manifest in force does not name."""
    manifest = claim(folder, kind) or {"tensors": None, "tables": {}}
    named = {keep, manifest["tensors"], *manifest["tables"].values()}
    for file in folder.iterdir():
        if _OURS.fullmatch(file.name) and file.name not in named:
            file.unlink()


def read(path: PathLike, kind: str) -> Saved:
    """Open what ``write`` saved."""
    folder = Path(path).expanduser()
    with no_writer():
        manifest = read_manifest(folder, kind)
        try:
            tensors = load_file(folder / manifest["tensors"]) if manifest["tensors"] else {}
            tables = {name: pd.read_parquet(folder / f) for name, f in manifest["tables"].items()}
        except (SafetensorError, ValueError, OSError) as error:
            raise ValueError(f"A file in {folder} is truncated or missing: {error}") from error
    origin = Origin(**manifest["origin"]) if manifest["origin"] else None
    return Saved(manifest["fields"], origin, tensors, tables)
