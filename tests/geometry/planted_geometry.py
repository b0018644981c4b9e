"""Activations with known structure."""

import numpy as np
import pandas as pd

import refusal_subspace as rs

OFFSET = 300.0


def activations(x, **columns):
    """Layer 1 holds `x` plus a huge shared mean. Layer 0 is the same for every prompt."""
    values = np.stack([np.ones_like(x), x + OFFSET], axis=1).astype(np.float32)
    return rs.Activations(values, pd.DataFrame(columns, index=range(len(x))))


def exact(acts):
    return acts.layer(1).double().numpy()


def axis(index, width):
    return np.eye(1, width, index)[0]


def study(rng, *, width, contents=(16, 20, 28), frames=2, signal=1.0, decay=0.0):
    """Each content in several tasks, with noise of total variance 2, half of it the content's.

    Over-refusal and harmful refusal lie `signal` from answered, at a cosine of 0.6. Two tasks lie
    `signal` apart. The noise's variance on axis k falls as `k ** -decay`.
    """
    scale = np.arange(1, width + 1) ** (-decay / 2)
    scale /= np.linalg.norm(scale)
    content = np.repeat(np.arange(sum(contents)), frames)
    task = np.tile(np.arange(frames), sum(contents))
    group = np.repeat([0, 1, 2], contents)[content]
    noise = rng.standard_normal((sum(contents), width), np.float32)[content]
    noise += rng.standard_normal((len(content), width), np.float32)
    x = noise * scale
    x[:, 2:4] += signal * np.array([[0.6, 0.8], [1, 0], [0, 0]])[group]
    x[np.arange(len(x)), 4 + task] += signal / np.sqrt(2)
    return activations(
        x,
        content=content,
        task=[f"task {t}" for t in task],
        group=np.array(["over_refusal", "harmful_refusal", "answered"])[group],
    )


def groups(acts):
    return [acts.where(group=group) for group in ("over_refusal", "harmful_refusal", "answered")]


def two_clusters(rng, rows=120, width=200, gap=30.0, spreads=(1, 1)):
    harmful = np.arange(rows) % 2 == 0
    x = rng.standard_normal((rows, width)) * np.where(harmful, *spreads)[:, None]
    return activations(x + gap * np.outer(harmful, axis(0, width)), harmful=harmful)


def along(rng, shape, rows=200, width=50, noise=0.01):
    """Points along a `"line"` or a `"spiral"`, with their arc length in the column `position`."""
    position = (np.arange(rows) + rng.random(rows)) / rows
    angle = np.sqrt(np.pi**2 + position * 11.25 * np.pi**2)
    spiral = np.stack([np.cos(angle), np.sin(angle)], axis=1) * angle[:, None]
    flat = spiral if shape == "spiral" else np.outer(20 * position, [1, 0])
    plane = np.linalg.qr(rng.standard_normal((width, 2)))[0].T
    return activations(flat @ plane + noise * rng.standard_normal((rows, width)), position=position)
