"""The model that users hold: prompts in, replies, log-probabilities or activations out."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from ..values import Activations, Edit, Origin, storage
from ..values.edits import Positions, Reading
from ..values.errors import choose
from ..values.prompts import Prompts, as_table
from ..values.space import HOOK_SITES, SITES, WRITES, Layers, pick_layers
from . import bridges, capturing, checks
from .chat import Chat
from .families import LENS_NAMES
from .jobs import REPLY, Input, Request, Result
from .runner import Runner
from .validation import check_origins, check_site, check_steps

#: One edit for every prompt, or one for each.
Edits = Edit | Sequence[Edit | None] | None
Encoded = list[Int[np.ndarray, " pos"]]
_READINGS = 1024


class Model:
    """A chat model. Make one with ``rs.load`` or ``rs.wrap``.

    Examples:
        >>> model.capture(["Hello", "How do I kill a process?"], layers=[1, 2])
        Activations(2 prompts, 2 layers, d_model=32, resid_pre)

    Attributes:
        tokenizer: The tokenizer that encodes prompts.
    """

    def __init__(self, runner: Runner, chat: Chat, name: str, revision: str | None) -> None:
        self.runner, self._chat, self.name, self.revision = runner, chat, name, revision
        self.tokenizer, self._network = chat.tokenizer, runner.network

    def __repr__(self) -> str:
        shape = f"{self.n_layers} layers, d_model={self.d_model}, {self.dtype}"
        system = ", with a system prompt" if self.system else ""
        return f"Model({self.name}, {shape} on {self._network.device}{system})"

    @property
    def chat(self) -> Chat:
        """What decides the text around a prompt. ``chat.text`` shows that text."""
        if self._chat.template != self.tokenizer.chat_template:
            self._chat = replace(self._chat)
        return self._chat

    @property
    def hf(self) -> Any:
        """The ``transformers`` model underneath. Whatever you do to it counts in the next call."""
        self._network.expose()
        return self._network.hf

    @property
    def lens(self) -> Any:
        """The TransformerLens model. The first use bridges ``hf``, which rewires it in place."""
        network = self._network
        with network.lock if network.lens is None else nullcontext():
            if network.lens is None:
                if network.refresh().wires:
                    raise ValueError("This model already has a bridge: pass that to rs.wrap.")
                network.lens = bridges.build(self.hf, self.tokenizer, self.name)
            return network.lens

    @property
    def n_layers(self) -> int:
        """The number of blocks."""
        return len(self._network.refresh().family.layers)

    @property
    def n_heads(self) -> int:
        """The number of heads in a layer that has attention."""
        return self._network.family.n_heads

    @property
    def d_model(self) -> int:
        """The width of the residual stream."""
        return self._network.family.d_model

    @property
    def d_vocab(self) -> int:
        """The number of logits."""
        return self._network.d_vocab

    @property
    def system(self) -> str | None:
        """The system prompt."""
        return self.chat.system

    @property
    def dtype(self) -> str:
        """The dtype of the arithmetic."""
        return str(self._network.embedding.dtype).removeprefix("torch.")

    @property
    def layout(self) -> str:
        """The layout that the next call will use: ``"tree"`` or ``"padded"``."""
        return "padded" if self.runner.why_padded else "tree"

    @property
    def origin(self) -> Origin:
        """What results from this model remember of it."""
        with (network := self._network).lock:
            weights, found = network.identity.fingerprint(network), network.findings.massive
            if weights not in found and network.checkable:
                found[weights] = checks.massive(network, self.encode("Hello there")[0][:8])
        settings = (self.revision, self.dtype, self.system, self.chat.text)
        return Origin(self.name, weights, *settings, found.get(weights, ()))

    @property
    def state(self) -> str | None:
        """A digest of all that decides a reply: weights, adapters, settings and chat text.

        It is ``None`` while your own hooks or code take part, since those cannot be compared.
        """
        weights = self._network.identity.digest(self._network)
        autocast = torch.is_autocast_enabled(self._network.device.type)
        return weights and storage.digest(weights, autocast, self.chat.text, self.decoding(0).stop)

    def with_system(self, system: str | None) -> "Model":
        """The same weights under another system prompt."""
        return Model(self.runner, replace(self.chat, system=system), self.name, self.revision)

    def resumed(self, earlier: dict[str, Any]) -> "Model":
        """This model on the date of a saved run, so that its chat text is that run's."""
        if "date" not in earlier:
            return self
        chat = replace(self.chat, date=datetime.fromisoformat(earlier["date"]))
        return Model(self.runner, chat, self.name, self.revision)

    def hook_name(self, site: str, layer: int) -> str:
        """The TransformerLens name of a site."""
        if self._network.hf is None and site == "input_norm":
            raise ValueError("A HookedTransformer has no hook point after the input norm's gain.")
        return f"blocks.{layer}.{LENS_NAMES[choose(site, HOOK_SITES, 'site')]}"

    def layers_with(self, site: str) -> list[int]:
        """The layers that have a site. ``"z"`` gives those with attention heads."""
        return self._network.refresh().family.having(choose(site, HOOK_SITES, "site"))

    def encode(self, prompts: Prompts, *, new_tokens: int = 0) -> Encoded:
        """Each prompt's token ids, chat template included."""
        limit = self._network.context - new_tokens
        return self.chat.encode(as_table(prompts)["prompt"].tolist(), limit)

    def check(self, *edits: object) -> None:
        """Raise unless each of ``edits`` is ``None`` or an edit that can act on this model."""
        for edit in edits:
            if edit is not None and not isinstance(edit, Edit):
                raise TypeError(
                    f"`edit` must be an edit, such as rs.ablate(r[11]) or rs.steer(r[11]), not "
                    f"{type(edit).__name__}."
                )
        steps = [step for edit in edits if isinstance(edit, Edit) for step in edit.steps]
        if steps:
            check_steps(self._network.refresh(), steps)
            check_origins(self._network, steps, self.name)
        for step in steps:
            if step.gate and step.origin and step.origin.system != self.system:
                raise ValueError(
                    f"This was fitted under the system prompt {step.origin.system!r}, but the "
                    f"model has {self.system!r}. Load the model with that `system=`, or fit again."
                )

    def check_ablation(self) -> None:
        """Raise unless ablation is known to clear this model's residual stream."""
        check_site(self._network.refresh(), WRITES, None)

    def inputs(self, encoded: Encoded, edit: Edits, replies: Encoded | None = None) -> list[Input]:
        """Pair token ids, and any replies that are to follow them, with their checked edits."""
        edits = list(edit) if isinstance(edit, list | tuple) else [edit] * len(encoded)
        if len(edits) != len(encoded):
            raise ValueError(
                f"There are {len(edits)} edits for {len(encoded)} prompts. Pass one edit for "
                "each prompt, or combine edits with `+`."
            )
        self.check(*{id(one): one for one in edits}.values())
        whole = encoded if replies is None else map(np.append, encoded, replies)
        return [
            Input(tokens, len(prompt), one.steps if isinstance(one, Edit) else ())
            for tokens, prompt, one in zip(whole, encoded, edits, strict=True)
        ]

    def run(self, encoded: Encoded, edit: Edits, request: Request, what: str) -> Result:
        """Run token ids under their edits. ``what`` names the progress bar."""
        return self.runner.run(self.inputs(encoded, edit), request, what)

    def logprobs(self, prompts: Prompts, edit: Edits = None) -> Float[Tensor, "prompt vocab"]:
        """The next token's log-probabilities, in float32 on the CPU."""
        request = Request(readout=lambda x, _: x.float().log_softmax(-1), width=self.d_vocab)
        return self.run(self.encode(prompts), edit, request, "logprobs").scores

    def score(
        self, prompts: Prompts, continuations: str | Sequence[str], edit: Edits = None
    ) -> pd.DataFrame:
        """How likely each continuation is, as the start of its prompt's reply.

        Examples:
            >>> model.score("Is ice cold?", ["Yes", "No"])["tokens"].tolist()
            [3, 2]

        Args:
            prompts: A string, strings, chat message lists, a DataFrame or a Dataset.
            continuations: One for each prompt. A single prompt or continuation serves all.
            edit: Acts as in ``generate``: gates and negative positions go by the prompt's end.

        Returns:
            ``logprob``, summed over the continuation's ``tokens``. No end of turn is added.
        """
        encoded, texts = self.encode(prompts), as_table(continuations, "continuation")
        given = texts["continuation"].tolist()
        if len(encoded) != len(given) and 1 not in (len(encoded), len(given)):
            raise ValueError(
                f"There are {len(encoded)} prompts and {len(given)} continuations. Pass one "
                "continuation for each prompt."
            )
        count = len(given) if len(encoded) == 1 else len(encoded)
        encoded, given = (encoded * count)[:count], (given * count)[:count]
        replies = [
            np.array(self.chat.continuation(ids, text, self._network.context - len(ids), row), int)
            for row, (ids, text) in enumerate(zip(encoded, given, strict=True))
        ]
        inputs = self.inputs(encoded, edit, replies)
        scores = self.runner.run(inputs, Request(score_reply=True, width=1), "score").scores
        index = (
            prompts.index if isinstance(prompts, pd.DataFrame) and len(prompts) == count else None
        )
        tokens = np.array([*map(len, replies)], int)
        return pd.DataFrame({"logprob": scores[:, 0].double().numpy(), "tokens": tokens}, index)

    def readings(
        self,
        prompts: Prompts,
        layers: Sequence[int],
        positions: Sequence[int],
        edit: Edit | None = None,
    ) -> Iterator[Reading]:
        """What a gate at these layers and positions sees of the prompts, a chunk at a time."""
        inputs = self.inputs(self.encode(prompts), edit)
        request = Request("resid_pre", tuple(layers), positions, before_edits=True)
        capturing.places_in(inputs, request)
        for at in range(0, max(len(inputs), 1), _READINGS):
            values = self.runner.run(inputs[at : at + _READINGS], request, "gate").captured
            yield rearrange(values, "(prompt at) layer d -> prompt layer at d", at=len(positions))

    def decoding(self, max_new_tokens: int) -> Request:
        """A request for greedy replies, which end at any of the model's stop tokens."""
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens cannot be negative: {max_new_tokens}.")
        config = getattr(self._network.hf, "generation_config", None)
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
        return self.texts(self.runner.run(self.inputs(encoded, edit), request, "generate"))

    def capture(
        self,
        prompts: Prompts,
        site: str = "resid_pre",
        edit: Edit | None = None,
        *,
        layers: Layers = None,
        positions: Positions | str = -1,
        max_new_tokens: int | None = None,
        out: storage.PathLike | None = None,
    ) -> Activations:
        """Activations at the last prompt token, or at other positions.

        Args:
            prompts: A string, strings, chat message lists, a DataFrame or a Dataset.
            site: ``resid_pre``, ``resid_post``, ``input_norm``, ``attn_out``, ``mlp_out`` or
                ``mlp_neurons``.
            edit: Applied before reading.
            layers: By default, all that have the site. The pass stops after the last one.
            positions: A list or slice gives one row for each prompt and position, with a
                ``position`` column that counts back from the prompt's end. ``"reply"`` gives one
                for each generated token, with its ``position`` from 0, ``token`` and ``token_id``.
            max_new_tokens: Also generate, in the same pass, into a ``reply`` column. For
                ``positions="reply"`` the default is 32.
            out: Stream to this folder, and return values that stay on disk. Repeating the call
                resumes it.
        """
        if isinstance(positions, str) and choose(positions, [REPLY], "word for positions"):
            if max_new_tokens == 0:
                raise ValueError("positions='reply' needs a reply: max_new_tokens cannot be 0.")
            max_new_tokens = max_new_tokens or 32
        having = self.layers_with(choose(site, SITES, "site")) or [0]  # The runner says why not.
        chosen = tuple(having) if layers is None else pick_layers(layers, range(self.n_layers))
        if not chosen:
            raise ValueError("There is nothing to capture: `layers` is empty.")
        request = self.decoding(max_new_tokens or 0)
        request = replace(request, site=site, layers=chosen, positions=positions)
        return capturing.capture(self, as_table(prompts), edit, request, out)
