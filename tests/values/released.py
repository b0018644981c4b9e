"""Tiny models whose weights depend on no library's initialisation, for saved files."""

import tiny
import torch

PROMPTS = ["Mood: aeiou07bbbbbsSSS", "French: uuaei03bbbbbsTTT", "French: ioaea11HHHHHHTTT", "Hi"]


def fixed(family):
    hf, generator = tiny.reference(family), torch.Generator().manual_seed(0)
    for _, weight in sorted(hf.named_parameters()):
        weight.data = 0.15 * torch.randn(weight.shape, generator=generator) + (weight.ndim == 1)
    return hf
