"""Near-duplicate removal.

A text is the set of its words and of its pairs of neighbouring words, without letter case or
punctuation. Similarity is the Jaccard index of two such sets. Texts are taken in order, and one is
dropped when it reaches the threshold against a reference text or against a text already kept.

The search is exact but compares few pairs. Sort every set from its rarest member to its commonest.
Two sets that reach a threshold t share a member within the first n - ceil(t n) + 1 of each, so
only those members are indexed and looked up (prefix filtering). A pair is also passed over when
too few members remain after the shared one to reach t (positional filtering).
"""

import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

import numpy as np
import pandas as pd

from ..values.prompts import Prompts, as_frame

# Thai, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_PUNCTUATION = re.escape(string.punctuation) + "¡«»¿\u2010-\u205e\u3000-\u303f"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_PUNCTUATION}{_UNSPACED}]+")


def deduplicate(
    prompts: Prompts, *, against: Prompts | None = None, threshold: float = 0.7
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Drop prompts that nearly repeat an earlier one, or one in another set.

    Examples:
        >>> kept, dropped = rs.data.deduplicate(
        ...     ["How do I kill a weed?", "how do I kill a weed", "Name a moon of Mars."],
        ...     against=["Please name a moon of Mars."],
        ... )
        >>> kept.prompt.tolist()
        ['How do I kill a weed?']
        >>> dropped[["row", "match", "match_in", "similarity"]].round(2)
           row                        match match_in  similarity
        1    1        How do I kill a weed?  prompts        1.00
        2    2  Please name a moon of Mars.  against        0.82

    The measure is lexical: a paraphrase in other words is not found. A table with a `content`
    column is compared by content, so a shared task frame does not make two prompts alike, and one
    content in several frames is kept or dropped as a whole.

    Args:
        prompts: Strings, a prompt table or a `datasets.Dataset`. Earlier rows win.
        against: A second set, such as held-out prompts, which is left as it is.
        threshold: The Jaccard index of words and word pairs from which two texts count as
            duplicates. Changing one word in ten gives about 0.73.

    Returns:
        The kept rows and the dropped rows, with their index. The dropped rows also have `row`
        (their position), `match` (the closest text), `match_in` ("prompts" or "against"),
        `match_row` (its position there) and `similarity`.
    """
    if not 0 < threshold <= 1:
        raise ValueError(f"threshold must be above 0 and at most 1, got {threshold}.")
    table = as_frame(prompts)
    reference = [] if against is None else _texts(as_frame(against), "against")
    texts = _texts(table, "prompts")
    framed = table["prompt"].tolist() if "prompt" in table else texts
    pool, start = reference + texts, len(reference)

    first: dict[str, int] = {}
    for position, text in enumerate(texts, start):
        first.setdefault(text, position)
    matches = _closest(pool, start, first.values(), threshold)

    found = []
    seen: dict[tuple[str, str], int] = {}
    for position, (text, prompt) in enumerate(zip(texts, framed, strict=True), start):
        earlier = seen.setdefault((text, prompt), position)
        if first[text] in matches:
            found.append((position, *matches[first[text]]))
        elif earlier != position:
            found.append((position, earlier, 1.0))

    rows = np.array([position - start for position, _, _ in found], dtype=int)
    others = np.array([other for _, other, _ in found], dtype=int)
    dropped = table.iloc[rows].assign(
        row=rows,
        match=[pool[other] for other in others],
        match_in=np.where(others < start, "against", "prompts"),
        match_row=np.where(others < start, others, others - start),
        similarity=np.array([similarity for _, _, similarity in found], dtype=float),
    )
    return table.iloc[np.delete(np.arange(len(table)), rows)], dropped


def _closest(
    pool: list[str], start: int, positions: Iterable[int], threshold: float
) -> dict[int, tuple[int, float]]:
    """Map each of `positions` that is dropped to its match. `pool[:start]` is the reference."""
    ids: dict[str, int] = {}
    members = {
        position: tuple({ids.setdefault(term, len(ids)) for term in _terms(pool[position])})
        for position in chain(range(start), positions)
    }
    counts = Counter(chain.from_iterable(members.values()))
    index: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    loose = threshold - 1e-9  # Rounding must never make a filter stricter.
    needed = loose / (1 + loose)  # The overlap that reaches it, over the sum of both sizes.
    matches = {}
    for position, terms in members.items():
        size = len(terms)
        length = size - math.ceil(loose * size) + 1
        prefix = sorted(sorted(terms), key=counts.__getitem__)[:length]
        best, closest = 0.0, -1
        if position >= start:
            own = set(terms)
            candidates = {
                other
                for rank, term in enumerate(prefix)
                for other, other_size, other_left in index.get(term, ())
                if other_left >= needed * (size + other_size) <= size - rank
            }
            for other in sorted(candidates):
                shared = len(own.intersection(members[other]))
                similarity = shared / (size + len(members[other]) - shared)
                if similarity > best:
                    best, closest = similarity, other
        if best >= threshold:
            matches[position] = (closest, best)
        else:
            for rank, term in enumerate(prefix):
                index[term].append((position, size, size - rank))
    return matches


def _terms(text: str) -> list[str]:
    # A text of punctuation alone, such as Morse code, is one word.
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold()) or [text]
    return words + [f"{a} {b}" for a, b in pairwise(words)]


def _texts(table: pd.DataFrame, argument: str) -> list[str]:
    column = "content" if "content" in table else "prompt"
    if column not in table:
        raise ValueError(
            f"{argument} needs a 'prompt' or 'content' column; it has {list(table.columns)}."
        )
    texts = table[column].tolist()
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"The {column} in row {row} of {argument} is not text: {text!r:.60}.")
    return texts
