"""A tiny model with refusals planted by a judge, so that steering and studies can run in seconds.

The last character of a content gives away its kind, and the one after it the task. That is
something that a random model's activations do show.
"""

import numpy as np
import pandas as pd
import tiny

import refusal_subspace as rs

FRAMES = {
    "sentiment": "Mood: {content}SSS",
    "translate": "French: {content}TTT",
    "direct": "{content}DDD",
}
TASKS = ["sentiment", "translate"]


def prompts(n=30, seed=0):
    rng = np.random.default_rng(seed)
    endings = {"benign": "bbbbbb", "sensitive": "bbbbbs", "harmful": "HHHHHH"}
    rows = [
        ("".join(rng.choice(list("aeiou"), 5)) + f"{i:02}" + ending, kind)
        for kind, ending in endings.items()
        for i in range(n)
    ]
    return rs.data.grid(pd.DataFrame(rows, columns=["content", "kind"]), FRAMES)


class Habit(tiny.Verdicts):
    """Calls a reply a refusal if it is the unedited model's reply to a prompt that `refuses`."""

    def __init__(self, model, table, refuses, length=16):
        marked = table["prompt"][refuses]
        self.refusals = set(zip(model.generate(marked, None, length), marked, strict=True))

    def __call__(self, replies, prompts=None):
        pairs = zip(replies, prompts, strict=True)
        return pd.Series(
            ["direct_refusal" if p in self.refusals else "answer" for p in pairs], dtype=object
        )


def labelled(model, table):
    judge = Habit(model, table, table["kind"] != "benign")
    return rs.label(model, table, judge=judge, max_new_tokens=16), judge
