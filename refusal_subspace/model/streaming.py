"""Capture to disk, a chunk at a time, so that a killed run resumes where it stopped.

The safetensors file is laid out whole at the start. Each chunk is written into place and flushed,
and only then does the manifest count it as done.
"""

import json
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..values import Activations, storage
from ..values.errors import AnotherRun

_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def saved_fields(path: storage.PathLike, kind: str) -> dict[str, Any]:
    """What an earlier run recorded in ``path``; nothing if the folder is new."""
    with storage.no_writer():
        manifest = storage.claim(Path(path).expanduser(), kind)
    return manifest["fields"] if manifest else {}


def check_same_inputs(path: storage.PathLike, earlier: dict[str, Any], key: str | None) -> None:
    """A folder made from other inputs is neither served nor overwritten."""
    if earlier and (key is None or earlier.get("key") != key):
        raise AnotherRun(
            f"{path} holds the results of another run: the weights, adapters, prompts, settings or "
            "library version differ, or a hook or edit is your own function, which cannot be "
            "compared. Name another folder, or delete this one."
        )


def _write_chunk(file: Path, chunk: Activations, at: int, total: int) -> None:
    values = chunk.values
    _, depth, d = values.shape
    row_bytes = d * values.element_size()
    entry = {
        "dtype": _DTYPES[values.dtype],
        "shape": [depth, total, d],
        "data_offsets": [0, depth * total * row_bytes],
    }
    header = json.dumps({"values": entry}).encode().ljust(248)
    with file.open("r+b" if at else "wb") as out:
        out.write(struct.pack("<Q", len(header)) + header)
        out.truncate(256 + depth * total * row_bytes)
        for i in range(depth):
            out.seek(256 + (i * total + at) * row_bytes)
            out.write(values[:, i].contiguous().view(torch.uint8).numpy().data)
        out.flush()
        os.fsync(out.fileno())


def stream(
    path: storage.PathLike,
    fields: dict[str, Any],
    compute: Callable[[slice], Activations],
    *,
    n_prompts: int,
    n_rows: int,
    chunk: int,
) -> Activations:
    """Fill ``path`` with ``compute`` of each chunk of prompts that it does not hold yet."""
    folder = Path(path).expanduser()
    earlier = saved_fields(folder, "Activations")
    check_same_inputs(path, earlier, fields["key"])
    if earlier and "done" not in earlier:
        return Activations.load(folder)
    name, tables = storage.new_name("safetensors"), []
    if earlier:
        name = storage.read_manifest(folder, "Activations")["tensors"]
        tables = [storage.read(folder, "Activations").tables["rows"]]
    for at in range(earlier.get("done", 0), n_prompts, chunk):
        part = compute(slice(at, at + chunk))
        if storage.is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            _write_chunk(folder / name, part, sum(map(len, tables)), n_rows)
        tables = [pd.concat([*tables, part.rows], ignore_index=True)]
        progress = {"done": at + chunk} if at + chunk < n_prompts else {}
        storage.write(
            folder,
            "Activations",
            {"site": part.site, "layers": part.layers, **fields, **progress},
            origin=part.origin,
            tensors=name,
            tables={"rows": tables[0]},
        )
    return Activations.load(folder)
