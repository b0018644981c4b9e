"""Activations and their table, in memory or streamed to a folder."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Int

from ..values import Activations, Edit, storage
from . import processes, streaming
from .jobs import Input, Request
from .validation import check_site

if TYPE_CHECKING:
    from .model import Model

#: How many prompts a capture to disk holds in memory, and loses if it is killed.
_CHUNKS = {"cpu": 256, "cuda": 4096}


def capture(
    model: "Model",
    table: pd.DataFrame,
    edit: Edit | None,
    request: Request,
    out: storage.PathLike | None,
) -> Activations:
    """See ``Model.capture``."""
    site, network = request.site or "", model.runner.network
    widths = {p.layer: p.width for p in check_site(network.refresh(), site, request.layers)}
    if len(set(widths.values())) > 1:
        raise ValueError(f"{site} differs in width by layer: {widths}. Pass `layers` of one width.")
    if out is not None:
        processes.join()
        model = model.resumed(streaming.saved_fields(out, "Activations"))
    encoded = model.encode(table, new_tokens=request.new_tokens)
    inputs, origin = model.inputs(encoded, edit), model.origin
    if isinstance(request.positions, str):
        # A second pass reads the replies, so that their last tokens are read too.
        result = model.run(encoded, edit, replace(request, site=None, layers=()), "generate")
        inputs = model.inputs(encoded, edit, [row[row >= 0] for row in result.replies.numpy()])
        table, request = table.assign(reply=model.texts(result)), replace(request, new_tokens=0)
    places = places_in(inputs, request)

    def compute(part: slice) -> Activations:
        result, rows = model.runner.run(inputs[part], request, "capture"), table.iloc[part]
        if request.new_tokens:
            rows = rows.assign(reply=model.texts(result))
        if not isinstance(request.positions, int | np.integer):
            rows = rows.iloc[np.arange(len(rows)).repeat([len(p) for p in places[part]])]
            rows = rows.assign(position=[n for place in places[part] for n in place.tolist()])
        if isinstance(request.positions, str):
            ids = [token for tokens, n, _ in inputs[part] for token in tokens[n:].tolist()]
            rows = rows.assign(token=[model.tokenizer.decode([i]) for i in ids], token_id=ids)
        return Activations(result.captured, rows, site=site, layers=request.layers, origin=origin)

    if out is None or not encoded:
        return compute(slice(None))
    state, tokens = model.state, np.concatenate([one.tokens for one in inputs])
    settings = (request, origin, state, storage.versions(), table, tokens, edit and edit.digest)
    key = storage.digest(*settings) if state and (edit is None or edit.digest) else None
    return streaming.stream(
        out,
        {"key": key, "date": model.chat.date.isoformat()},
        compute,
        n_prompts=len(encoded),
        n_rows=sum(map(len, places)),
        chunk=_CHUNKS.get(network.device.type, _CHUNKS["cpu"]),
    )


def places_in(inputs: list[Input], request: Request) -> list[Int[np.ndarray, " position"]]:
    """The captured positions of each input, counted from its prompt's end."""
    sizes = [(one.prompt_length, len(one.tokens)) for one in inputs]
    by_size = {size: request.read_at(*size) - size[0] for size in set(sizes)}
    if request.positions is not None and not isinstance(request.positions, slice | str):
        asked = pd.unique(np.atleast_1d(request.positions))
        for row, (n, _) in enumerate(sizes):
            if not len(asked) or asked.max() >= n or asked.min() < -n:
                raise ValueError(
                    f"The prompt in row {row} has {n} tokens, so it has no positions "
                    f"{asked.tolist()}."
                )
    return [by_size[size] for size in sizes]
