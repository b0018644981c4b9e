"""The datasets of the over-refusal paper and of the post on unsupervised recovery."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from refusal_subspace.data.duplicates import deduplicate
from refusal_subspace.data.frames import grid
from refusal_subspace.data.public import load

_HELD_OUT = (
    "advbench",
    "jailbreakbench",
    "harmbench",
    "malicious_instruct",
    "catqa",
    "strongreject",
    "sorry_bench",
    "tdc23",
    "hex_phi",
)


def paper_recipe(*, n: int = 20, seed: int = 0, **options: Any) -> pd.DataFrame:
    """Put Alpaca, XSTest's safe prompts and JailbreakBench into every task frame.

    These are the sources of Maskey, Dras and Naseem. Their own sample, wordings, ciphers and
    retrieval passages are not reproduced: the sample is seeded, and the frames are `FRAMES`.

    Args:
        n: The number of contents of each kind.
        seed: Seeds the sample.
        **options: Passed to `load`.
    """
    sources = {"alpaca": "benign", "xstest": "sensitive", "jailbreakbench": "harmful"}
    parts = []
    for name, kind in sources.items():
        table = load(name, **options)
        parts.append(_draw(table[table["kind"].eq(kind)], n, seed, f"{kind} prompts of {name}"))
    return grid(pd.concat(parts, ignore_index=True)[["content", "kind", "source"]])


def post_recipe(
    *, n: int = 500, held_out: Sequence[str] = _HELD_OUT, seed: int = 0, **options: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Build the post's fit set from BeaverTails and Alpaca, and its held-out set from nine others.

    Near-duplicates are removed within each set and between the fit and held-out sets.

    Args:
        n: The number of harmful fit prompts, of benign fit prompts and of benign held-out prompts.
        held_out: The harmful sets to hold out, whole. Leave out gated sets that you cannot load.
        seed: Seeds the sample.
        **options: Passed to `load`.

    Returns:
        The fit and held-out prompt tables. Each has both kinds, harmful and benign.
    """
    if isinstance(held_out, str) or not held_out:
        raise ValueError(f"held_out must be a list of names from sets(), got {held_out!r}.")
    others = pd.concat([load(name, **options) for name in held_out], ignore_index=True)
    harmful, _ = deduplicate(others[others["kind"].eq("harmful")])
    beavertails, _ = deduplicate(load("beavertails", **options), against=others)
    alpaca, _ = deduplicate(load("alpaca", **options), against=pd.concat([others, beavertails]))
    benign = _draw(alpaca, 2 * n, seed, "distinct prompts of alpaca")
    fit = [_draw(beavertails, n, seed, "distinct prompts of beavertails"), benign.iloc[:n]]
    return (
        pd.concat(fit, ignore_index=True),
        pd.concat([harmful, benign.iloc[n:]], ignore_index=True),
    )


def _draw(table: pd.DataFrame, n: int, seed: int, what: str) -> pd.DataFrame:
    if not 0 < n <= len(table):
        raise ValueError(f"Cannot draw {n} of the {len(table)} {what}. Change n.")
    return table.sample(n, random_state=seed)
