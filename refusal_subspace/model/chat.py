"""Prompts to token ids, exactly as ``apply_chat_template`` gives them."""

import copy
import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Int
from jinja2 import TemplateError

from ..values.prompts import Message, as_messages

#: No tokenizer averages this many characters a token on text, so longer prompts are refused unread.
_CHARACTERS_PER_TOKEN = 32
#: A Unicode noncharacter, put inside a special token's name while the template runs.
_BREAK = "\ufdd0"
#: A tokenizer keeps a call's options as its own state, so two threads could swap them.
_TOKENIZING = threading.Lock()
_NEW_TURN, _SAME_TURN = "add_generation_prompt", "continue_final_message"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Chat:
    """A tokenizer and everything that decides the text around a prompt.

    Attributes:
        raw: Use prompts as they are, with no chat template.
        date: What a template that prints today's date is told.
    """

    tokenizer: Any
    system: str | None
    raw: bool
    thinking: bool
    date: datetime
    template: Any = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "template", copy.copy(self.tokenizer.chat_template))
        if not self.raw and not self.tokenizer.chat_template:
            raise ValueError(
                "This tokenizer has no chat template. Pass raw=True to use prompts as raw text, "
                "or set tokenizer.chat_template."
            )
        if self.raw and self.system:
            raise ValueError(
                "A system prompt needs a chat template, so it cannot go with raw=True."
            )

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        names = {*self.tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        ordered = sorted((name for name in names if len(name) > 1), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")

    @cached_property
    def _dated_template(self) -> str:
        template = self.tokenizer.get_chat_template()
        return _TODAY.sub(lambda call: repr(self.date.strftime(call[2])), template)

    def _template(self, chats: list[list[Message]], how: str | None = _NEW_TURN) -> list[str]:
        return self.tokenizer.apply_chat_template(
            chats,
            tokenize=False,
            **({how: True} if how else {}),
            enable_thinking=self.thinking,
            chat_template=self._dated_template,
        )

    @cached_property
    def _takes_system(self) -> bool:
        probe = [{"role": "system", "content": "Zq"}, {"role": "user", "content": "Hi"}]
        try:
            if "Zq" in self._template([probe])[0]:
                return True
        except TemplateError:
            pass
        warnings.warn(
            "This chat template has no system role, so the system text opens the first user turn.",
            stacklevel=2,
        )
        return False

    def _prepare(self, messages: list[Message]) -> list[Message]:
        if _begun(messages) == "":
            messages = messages[:-1] or messages  # Nothing to continue, so the template opens it.
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if messages[0]["role"] == "system" and len(messages) > 1 and not self._takes_system:
            opening = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [{**messages[1], "content": opening}, *messages[2:]]
        return [
            {**m, "content": self._special.sub(lambda t: t[0][0] + _BREAK + t[0][1:], m["content"])}
            if m.get("content")
            else m
            for m in messages
        ]

    @cached_property
    def text(self) -> str:
        """The exact text around a user's prompt."""
        if self.raw:
            return "{prompt}"
        return self._template([self._prepare(as_messages("{prompt}", 0))])[0].replace(_BREAK, "")

    @property
    def opening(self) -> str:
        """``<think>`` if the template leaves the model inside a thinking block."""
        return "<think>" if self.text.rstrip().endswith("<think>") else ""

    @property
    def closing_tokens(self) -> int:
        """How many tokens the template puts after the instruction; at least 1."""
        after = self.text.rpartition("{prompt}")[2]
        return max(1, len(self._tokenize(after, add_special_tokens=False)))

    @cached_property
    def end_of_turn(self) -> list[int]:
        """The special token, if any, with which the template closes a reply."""
        if self.raw:
            return []
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Zq"}]
        found = self._special.match(self._template([turns], None)[0].split("Zq")[-1].strip())
        return [self.tokenizer.convert_tokens_to_ids(found[0])] if found else []

    def _tokenize(self, texts: str | list[str], **options: bool) -> Any:
        with _TOKENIZING:
            return self.tokenizer(texts, verbose=False, **options)["input_ids"]

    def _encode_literally(self, text: str) -> list[int]:
        """Only the template's own special tokens are special; the user's are spelt out."""
        ids = []
        for i, piece in enumerate(self._special.split(text)):
            options = {"add_special_tokens": False, "split_special_tokens": i % 2 == 0}
            ids += self._tokenize(piece.replace(_BREAK, ""), **options)
        return ids

    def encode(self, prompts: Sequence[Any], limit: int) -> list[Int[np.ndarray, " pos"]]:
        """Token ids for each prompt, none longer than ``limit``."""
        chats = [as_messages(prompt, row) for row, prompt in enumerate(prompts)]
        for row, messages in enumerate(chats):
            size = sum(len(message.get("content") or "") for message in messages)
            if size > _CHARACTERS_PER_TOKEN * max(limit, 1):
                raise ValueError(_too_long(row, f"{size:,} characters", limit))
        keys = [p if isinstance(p, str) else row for row, p in enumerate(prompts)]
        distinct = list(dict(zip(keys, chats, strict=True)).items())
        found: dict[str | int, np.ndarray] = {}
        for at in range(0, len(distinct), 1024):
            names, some = zip(*distinct[at : at + 1024], strict=True)
            found.update(
                zip(names, map(partial(np.array, dtype=np.int64), self._ids(some)), strict=True)
            )
        encoded = [found[key].copy() for key in keys]
        for row, ids in enumerate(encoded):
            if len(ids) > limit:
                raise ValueError(_too_long(row, f"{len(ids):,} tokens", limit))
            if not len(ids):
                raise ValueError(f"The prompt in row {row} is empty.")
        return encoded

    def _ids(self, chats: Sequence[list[Message]]) -> list[list[int]]:
        if self.raw:
            if any(len(messages) > 1 for messages in chats):
                raise ValueError("With raw=True, prompts must be strings, not conversations.")
            return self._tokenize([m[0]["content"] for m in chats])
        prepared, texts = [self._prepare(messages) for messages in chats], [""] * len(chats)
        ends = [bool(_begun(messages)) for messages in chats]
        for continued in set(ends):
            rows = [row for row, end in enumerate(ends) if end == continued]
            how = _SAME_TURN if continued else _NEW_TURN
            for row, text in zip(
                rows, self._template([prepared[r] for r in rows], how), strict=True
            ):
                texts[row] = text
        plain = self._tokenize(texts, add_special_tokens=False)
        return [
            self._encode_literally(text) if _BREAK in text else ids
            for text, ids in zip(texts, plain, strict=True)
        ]

    def continuation(
        self, prompt: Int[np.ndarray, " pos"], text: str, room: int, row: int
    ) -> list[int]:
        """The ids of ``text`` as it would follow a prompt, with no space put before it."""
        if not isinstance(text, str):
            raise TypeError(f"The continuation in row {row} is {text!r:.60}, which is not text.")
        ids = None
        if len(text) <= _CHARACTERS_PER_TOKEN * room:
            end = self.tokenizer.decode(prompt[-1:])
            options = {"add_special_tokens": False, "split_special_tokens": True}
            before, both, alone = self._tokenize([end, end + text, text], **options)
            ids = both[len(before) :] if both[: len(before)] == before else alone
        if ids is None or len(ids) > room:
            raise ValueError(
                f"The continuation in row {row} is longer than the {room:,} tokens that the "
                "model's context leaves after its prompt."
            )
        return ids


def _begun(messages: list[Message]) -> str | None:
    """The start of the reply, if the last message gives one."""
    last = messages[-1]
    return last["content"] if last["role"] == "assistant" and not last.get("tool_calls") else None


def _too_long(row: int, size: str, limit: int) -> str:
    return (
        f"The prompt in row {row} has {size}, but the model's context leaves room for {limit:,} "
        "tokens before the reply. Shorten it, or ask for fewer new tokens; nothing is cut for you."
    )
