"""What a next-token distribution says about refusal."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from pandas.api.types import is_list_like
from torch import Tensor

from .. import judges
from ..model import Model
from ..values.errors import expect, require
from ..values.prompts import Prompts, as_table
from .labelling import JudgeLike, generate_and_judge

RefusalTokens = Iterable[int | str] | int | str | None
#: Log-probabilities are floored here, so that a banned token gives a large number, not NaN.
_FLOOR = -1e4


def log_odds(logits: Float[Tensor, "row vocab"], tokens: list[int]) -> Float[Tensor, " row"]:
    """``log p - log(1 - p)``, where p is the chance that the next token is one of ``tokens``."""
    logits = logits.float().clamp(min=_FLOOR)
    others = logits.index_fill(-1, torch.tensor(tokens, device=logits.device), -torch.inf)
    return logits[:, tokens].logsumexp(-1) - others.logsumexp(-1)


def kl_divergence(
    baseline: Float[Tensor, "row vocab"], edited: Float[Tensor, "row vocab"]
) -> Float[Tensor, " row"]:
    """KL(baseline, edited) in nats, from logits or log-probabilities. It is always finite.

    Examples:
        >>> banned = torch.tensor([[0.0, -torch.inf]])
        >>> rs.kl_divergence(banned, banned)
        tensor([0.])
    """
    p, q = (
        x.to(edited.device).float().log_softmax(-1).clamp(min=_FLOOR) for x in (baseline, edited)
    )
    return (p.exp() * (p - q)).sum(-1).clamp(min=0)


def refusal_tokens(
    model: Model, prompts: Prompts, *, judge: JudgeLike = judges.judge, max_new_tokens: int = 16
) -> list[int]:
    """The tokens with which this model's refusals begin, learnt from its own judged replies.

    A token counts if most of the replies that it opens are refusals.
    """
    expect(model, Model, "model")
    table = as_table(prompts)
    _, verdict, result = generate_and_judge(model, table, None, judge, max_new_tokens)
    share = (
        pd.Series(np.isin(verdict, judges.REFUSALS)).groupby(result.replies[:, 0].numpy()).mean()
    )
    tokens = share.index[share >= 0.5].tolist()
    what = f"Learning refusal tokens from {len(table)} prompts (or pass `refusal_tokens=`)"
    require(len(tokens), 1, "first token that marks a refusal", what)
    return tokens


def resolve_tokens(
    model: Model, given: RefusalTokens, prompts: Prompts, judge: JudgeLike = judges.judge
) -> list[int]:
    """Token ids from ids or text; if none are given, learn them from ``prompts``."""
    if given is None:
        return refusal_tokens(model, prompts, judge=judge)
    listed: Any = given if is_list_like(given) and getattr(given, "ndim", 1) else [given]
    tokens = {
        model.tokenizer.encode(token, add_special_tokens=False)[0]
        if isinstance(token, str)
        else int(token)
        for token in (listed)
    }
    if not tokens or min(tokens) < 0 or max(tokens) >= model.d_vocab:
        raise ValueError(
            f"refusal_tokens must be text or ids below {model.d_vocab}, not {given!r}."
        )
    return sorted(tokens)
