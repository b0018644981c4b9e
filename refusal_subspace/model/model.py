"""The model that users hold: prompts in, replies, log-probabilities or activations out."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..values import Activations, Edit, Origin, storage
from ..values.edits import Positions
from ..values.errors import choose
from ..values.space import SITES, Layers, pick_layers
from . import processes, streaming
from .batch import Request, Result
from .chat import Chat
from .prompts import Prompts, as_table
from .runner import Runner

#: One edit for every prompt, or one for each.
Edits = Edit | Sequence[Edit | None] | None
Encoded = list[Int[np.ndarray, " pos"]]
#: How many prompts a capture to disk holds in memory, and loses if it is killed.
_CHUNKS = {"cpu": 256, "cuda": 4096}


class Model:
    """A chat model. Make one with ``rs.load`` or ``rs.wrap``.

    Examples:
        >>> model.capture(["Hello", "How do I kill a process?"], layers=[1, 2])
        Activations(2 prompts, 2 layers, d_model=32, resid_pre)

    Attributes:
        lens: The TransformerLens model underneath.
        tokenizer: The tokenizer that encodes prompts.
    """

    def __init__(self, runner: Runner, chat: Chat, name: str, revision: str | None) -> None:
        self.runner, self.chat, self.name, self.revision = runner, chat, name, revision
        self.lens, self.tokenizer = runner.lens.module, chat.tokenizer
        cfg = runner.lens.cfg
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.d_model: int = cfg.d_model

    def __repr__(self) -> str:
        shape = f"{self.n_layers} layers, d_model={self.d_model}, {self.dtype}"
        system = ", with a system prompt" if self.system else ""
        return f"Model({self.name}, {shape} on {self.runner.lens.device}{system})"

    @property
    def system(self) -> str | None:
        """The system prompt."""
        return self.chat.system

    @property
    def dtype(self) -> str:
        """The dtype of the arithmetic."""
        return str(self.runner.lens.embedding.dtype).removeprefix("torch.")

    @property
    def layout(self) -> str:
        """The layout that the next call will use: ``"tree"`` or ``"padded"``."""
        return "tree" if self.runner.shadow() else "padded"

    @property
    def origin(self) -> Origin:
        """What results from this model remember of it."""
        weights = self.runner.lens.fingerprint
        return Origin(self.name, weights, self.revision, self.dtype, self.system, self.chat.text)

    def with_system(self, system: str | None) -> "Model":
        """The same weights under another system prompt."""
        return Model(self.runner, replace(self.chat, system=system), self.name, self.revision)

    def resumed(self, earlier: dict[str, Any]) -> "Model":
        """This model on the date of a saved run, so that its chat text is that run's."""
        vars(self.runner.lens).pop("fingerprint", None)  # The weights may have changed since.
        if "date" not in earlier:
            return self
        chat = replace(self.chat, date=datetime.fromisoformat(earlier["date"]))
        return Model(self.runner, chat, self.name, self.revision)

    def hook_name(self, site: str, layer: int) -> str:
        """The TransformerLens name of a site."""
        return self.runner.lens.hook_name(site, layer)

    def encode(self, prompts: Prompts, *, new_tokens: int = 0) -> Encoded:
        """Each prompt's token ids, chat template included."""
        limit = self.runner.lens.cfg.n_ctx - new_tokens
        return self.chat.encode(as_table(prompts)["prompt"].tolist(), limit)

    def check(self, edit: object) -> None:
        """Raise unless ``edit`` is ``None`` or an edit that can act on this model."""
        if isinstance(edit, Edit):
            edit.check(self)
        elif edit is not None:
            raise TypeError(
                f"`edit` must be an edit, such as rs.ablate(r[11]) or rs.steer(r[11]), not "
                f"{type(edit).__name__}."
            )

    def run(self, encoded: Encoded, edit: Edits, request: Request, what: str) -> Result:
        """Run token ids under their edits. Every other method is a ``Request`` made here."""
        edits = list(edit) if isinstance(edit, list | tuple) else [edit] * len(encoded)
        if len(edits) != len(encoded):
            raise ValueError(
                f"There are {len(edits)} edits for {len(encoded)} prompts. Pass one edit for "
                "each prompt, or combine edits with `+`."
            )
        for one in {id(one): one for one in edits}.values():
            self.check(one)
        steps = [one.steps if isinstance(one, Edit) else () for one in edits]
        sites = {*request.sites, *(step.site for group in set(steps) for step in group)}
        for site in sites:
            self.runner.lens.point(site, 0)
        return self.runner.run(list(zip(encoded, steps, strict=True)), request, what)

    def logprobs(self, prompts: Prompts, edit: Edits = None) -> Float[Tensor, "prompt vocab"]:
        """The next token's log-probabilities, in float32 on the CPU."""
        request = Request(readout=lambda x, _: x.float().log_softmax(-1), width=self.d_vocab)
        return self.run(self.encode(prompts), edit, request, "logprobs").scores

    @property
    def d_vocab(self) -> int:
        """The number of logits."""
        cfg = self.runner.lens.cfg
        return cfg.d_vocab_out if getattr(cfg, "d_vocab_out", -1) > 0 else cfg.d_vocab

    def decoding(self, max_new_tokens: int) -> Request:
        """A request for greedy replies, which end at any of the model's stop tokens."""
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens cannot be negative: {max_new_tokens}.")
        config = getattr(self.runner.lens.hf, "generation_config", None)
        ends = [getattr(config, "eos_token_id", None), self.tokenizer.eos_token_id]
        stop = np.hstack([end for end in ends if end is not None] + [self.chat.end_of_turn])
        return Request(new_tokens=max_new_tokens, stop=tuple(stop.astype(int).tolist()))

    def texts(self, result: Result) -> list[str]:
        """The replies of a run, as text."""
        replies = [[token for token in row if token >= 0] for row in result.replies.tolist()]
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies]

    def generate(
        self,
        prompts: Prompts,
        edit: Edits = None,
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """Each prompt's reply, as new text only.

        Args:
            prompts: A string, strings, chat message lists, a DataFrame or a Dataset.
            edit: One edit, or a list with one for each prompt.
            max_new_tokens: The longest reply.
            temperature: 0 is greedy. Above 0, tokens are sampled.
            seed: Fixes the samples, however the work is cut.
        """
        if temperature < 0:
            raise ValueError(f"temperature cannot be negative: {temperature}.")
        request = self.decoding(max_new_tokens)
        encoded = self.encode(prompts, new_tokens=max_new_tokens)
        if temperature:
            uniforms = np.random.default_rng(seed).random((len(encoded), max_new_tokens))
            request = replace(request, temperature=temperature, uniforms=torch.as_tensor(uniforms))
        return self.texts(self.run(encoded, edit, request, "generate"))

    def capture(
        self,
        prompts: Prompts,
        site: str = "resid_pre",
        edit: Edit | None = None,
        *,
        layers: Layers = None,
        positions: Positions = -1,
        max_new_tokens: int = 0,
        out: storage.PathLike | None = None,
    ) -> Activations:
        """Activations at the last prompt token, or at other positions.

        Args:
            prompts: A string, strings, chat message lists, a DataFrame or a Dataset.
            site: ``resid_pre``, ``resid_post``, ``input_norm``, ``attn_out`` or ``mlp_out``.
            edit: Applied before reading.
            layers: By default, all. The pass stops after the last one.
            positions: A list or slice gives one row for each prompt and position, with a
                ``position`` column that counts back from the prompt's end.
            max_new_tokens: Also generate, in the same pass, into a ``reply`` column.
            out: Stream to this folder, and return values that stay on disk. Repeating the call
                resumes it.
        """
        table = as_table(prompts)
        request = replace(
            self.decoding(max_new_tokens),
            sites=(choose(site, SITES, "site"),),
            layers=pick_layers(layers, range(self.n_layers)),
            positions=positions,
        )
        if not request.layers:
            raise ValueError("There is nothing to capture: `layers` is empty.")
        model = self
        if out is not None:
            processes.join()
            model = self.resumed(streaming.saved_fields(out, "Activations"))
        encoded = model.encode(table, new_tokens=max_new_tokens)
        places = _places(encoded, request)

        def compute(part: slice) -> Activations:
            result = model.run(encoded[part], edit, request, "capture")
            rows = table.iloc[part]
            if max_new_tokens:
                rows = rows.assign(reply=model.texts(result))
            if not isinstance(positions, int | np.integer):
                rows = rows.iloc[np.arange(len(rows)).repeat([len(p) for p in places[part]])]
                rows = rows.assign(position=[n for place in places[part] for n in place.tolist()])
            return Activations(
                result.captured[0], rows, site=site, layers=request.layers, origin=model.origin
            )

        if out is None or not encoded:
            return compute(slice(None))
        settings = (request, model.origin, storage.versions(), table, np.concatenate(encoded))
        comparable = (edit is None or edit.digest) and not self.runner.lens.has_user_hooks()
        key = storage.digest(*settings, edit and edit.digest) if comparable else None
        return streaming.stream(
            out,
            {"key": key, "date": model.chat.date.isoformat()},
            compute,
            n_prompts=len(encoded),
            n_rows=sum(map(len, places)),
            chunk=_CHUNKS.get(self.runner.lens.device.type, _CHUNKS["cpu"]),
        )


def _places(encoded: Encoded, request: Request) -> list[Int[np.ndarray, " position"]]:
    """The captured positions of each prompt, counted from its end."""
    by_length = {n: request.read_at(n) - n for n in set(map(len, encoded))}
    if request.positions is not None and not isinstance(request.positions, slice):
        asked = pd.unique(np.atleast_1d(request.positions))
        for row, ids in enumerate(encoded):
            if not len(asked) or asked.max() >= len(ids) or asked.min() < -len(ids):
                raise ValueError(
                    f"The prompt in row {row} has {len(ids)} tokens, so it has no positions "
                    f"{asked.tolist()}."
                )
    return [by_length[len(ids)] for ids in encoded]
