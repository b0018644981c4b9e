"""Prompt tables: built in, from your files, or from public sets."""

from refusal_subspace.data.design import builtin, contents, mixed, sample, split
from refusal_subspace.data.duplicates import deduplicate
from refusal_subspace.data.files import read, write
from refusal_subspace.data.frames import FRAMES, Frame, grid
from refusal_subspace.data.public import load, sets
from refusal_subspace.data.recipes import paper_recipe, post_recipe

__all__ = [
    "FRAMES",
    "Frame",
    "builtin",
    "contents",
    "deduplicate",
    "grid",
    "load",
    "mixed",
    "paper_recipe",
    "post_recipe",
    "read",
    "sample",
    "sets",
    "split",
    "write",
]
