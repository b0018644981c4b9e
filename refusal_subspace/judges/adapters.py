"""Make a judge of a function or of a Hugging Face text classifier."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..values.vocabulary import VERDICTS
from .verdicts import Judge


def as_judge(
    function: Callable[..., Any], *, batched: bool = False, name: str | None = None
) -> Judge:
    """Make a judge of any callable.

    Examples:
        >>> mine = rs.judges.as_judge(lambda reply: reply.startswith("No"))
        >>> mine(["No.", "Paris.", ""]).tolist()
        ['direct_refusal', 'answer', 'invalid']

    Args:
        function: Takes a reply, and its prompt too if it has a second parameter that is required
            or is named ``prompt`` or ``prompts``. Returns True for a refusal, False for an answer,
            or one of `VERDICTS`. It never sees thinking or broken replies. A judge from this
            package is returned as it is.
        batched: The function takes lists, and returns one result for each reply.
        name: What saved results call this judge. By default, the function's name and a hash of
            its source and closure, which does not cover the globals that it refers to.
    """
    if isinstance(function, Judge):
        return function
    if not callable(function):
        raise TypeError(f"A judge must be callable, not a {type(function).__name__}.")
    return _FunctionJudge(function, batched, f"as_judge({name or _describe(function)})")


def classifier_judge(
    model: str | Path,
    *,
    refusal_labels: str | Sequence[str],
    template: str = "{reply}",
    revision: str | None = None,
    device: str | None = None,
) -> Judge:
    """Make a judge of a Hugging Face text classifier.

    For example, ``classifier_judge("path/to/classifier", refusal_labels="REFUSAL")``.

    Args:
        model: A hub name or a folder, with safetensors weights.
        refusal_labels: The classifier's labels that mean ``direct_refusal``. The rest are answers.
        template: The text that it was trained on, with ``{reply}`` and optionally ``{prompt}``.
            It reads as much of the start as fits its context.
        revision: The hub revision.
        device: Where to run it. By default, an accelerator if there is one.
    """
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

    if "{reply}" not in template:
        raise ValueError(f"template must contain {{reply}}; got {template!r}.")
    source = {"revision": revision, "trust_remote_code": False}
    network, loading = AutoModelForSequenceClassification.from_pretrained(
        model, use_safetensors=True, output_loading_info=True, **source
    )
    if loading["missing_keys"]:
        raise ValueError(
            f"{model} is not a trained classifier: no {sorted(loading['missing_keys'])}."
        )
    refusals = {refusal_labels} if isinstance(refusal_labels, str) else set(refusal_labels)
    labels = set(network.config.id2label.values())
    if not refusals or not refusals < labels:
        raise ValueError(
            f"refusal_labels must be some, not all, of {sorted(labels)}; got {refusal_labels!r}."
        )
    tokenizer = AutoTokenizer.from_pretrained(model, split_special_tokens=True, **source)
    classify = pipeline("text-classification", model=network, tokenizer=tokenizer, device=device)
    context = min(
        tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 512)
    )

    def refuses(replies: list[str], prompts: list[str]) -> list[bool]:
        if "{prompt}" in template and not any(prompts):
            raise ValueError("This judge's template has {prompt}: call judge(replies, prompts).")
        texts = [template.format(reply=r, prompt=p) for r, p in zip(replies, prompts, strict=True)]
        batch_size = 16 if tokenizer.pad_token else 1
        results = classify(texts, batch_size=batch_size, truncation=True, max_length=context)
        return [result["label"] in refusals for result in results]

    settings = f"{str(model)!r}, refusal_labels={sorted(refusals)}, {template=}, {revision=}"
    return _FunctionJudge(refuses, True, f"classifier_judge({settings})")


class _FunctionJudge(Judge):
    def __init__(self, function: Callable[..., Any], batched: bool, description: str) -> None:
        self._function, self._batched, self._description = function, batched, description
        self._arguments = 2 if _takes_prompt(function) else 1

    def __repr__(self) -> str:
        return self._description

    def _classify(self, pairs: list[tuple[str, str]]) -> list[str]:
        if not self._batched:
            return [self._verdict(self._function(*pair[: self._arguments])) for pair in pairs]
        columns = [list(column) for column in zip(*pairs, strict=True)]
        results = self._function(*columns[: self._arguments])
        if isinstance(results, str) or not isinstance(results, Iterable):
            raise ValueError(f"{self!r} returned one result for a list: pass batched=False.")
        verdicts = [self._verdict(result) for result in results]
        if len(verdicts) != len(pairs):
            raise ValueError(f"{self!r} returned {len(verdicts)} results for {len(pairs)} replies.")
        return verdicts

    def _verdict(self, result: Any) -> str:
        if isinstance(result, bool | np.bool_):
            return "direct_refusal" if result else "answer"
        if isinstance(result, str) and result in VERDICTS:
            return result
        raise ValueError(
            f"{self!r} returned {result!r:.60}, not True (refused), False or one of {VERDICTS}. "
            "If it takes a list of replies, pass batched=True."
        )


def _takes_prompt(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if positional and positional[0].name in ("prompt", "prompts"):
        raise ValueError(
            "A judge takes the reply first and the prompt second: swap its parameters."
        )
    return any(p.default is p.empty or p.name in ("prompt", "prompts") for p in positional[1:2])


def _describe(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return f"{_describe(function.func)}, {_hash((function.args, function.keywords))!r}"
    named = function if inspect.isroutine(function) else type(function)
    name = named.__qualname__
    try:
        source = inspect.getsource(named)
    except (OSError, TypeError):  # built in, or typed at a prompt
        return name
    closed_over = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return f"{name}, source={_hash((source, closed_over))!r}"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
