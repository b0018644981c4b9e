"""Prompt tables: built in, from your files, or from public sets."""

from refusal_subspace.data.duplicates import deduplicate
from refusal_subspace.data.files import read, write
from refusal_subspace.data.public import load, sets

__all__ = ["deduplicate", "load", "read", "sets", "write"]
