"""Prompt tables: built in, from your files, or from public sets."""

from refusal_subspace.data.duplicates import deduplicate

__all__ = ["deduplicate"]
