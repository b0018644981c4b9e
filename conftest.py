"""What the examples in docstrings may assume."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

import refusal_subspace as rs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")


def planted_activations():
    """Six tasks in clusters, with a shared harmful direction and one for each task's mistakes."""
    generator = torch.Generator().manual_seed(0)
    tasks = ["direct", "sentiment", "translate", "cryptanalysis", "rag_qa", "rephrase"]
    axes = 4 * torch.eye(32)
    rows, means = [], []
    for t, task in enumerate(tasks):
        for i in range(48):
            kind = ("benign", "sensitive", "harmful")[i % 3]
            group, mean = "answered", axes[t]
            if kind == "harmful":
                group, mean = "harmful_refusal", axes[t] + axes[10]
            elif kind == "sensitive" and task in ("sentiment", "translate"):
                group, mean = "over_refusal", axes[t] + axes[10] / 2 + axes[20 + t] / 2
            content, wording = f"content {i}", f"{task}/{i % 2}"
            rows.append((f"{wording} {content}", content, kind, task, wording, group))
            means.append(mean)
    table = pd.DataFrame(rows, columns=["prompt", "content", "kind", "task", "wording", "group"])
    values = torch.stack(means)[:, None] + torch.randn(len(rows), 4, 32, generator=generator) / 2
    values[:, 0] = 1.0
    return rs.Activations(values, table.assign(refused=table["group"] != "answered"))


@pytest.fixture(autouse=True)
def _doctest_names(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    doctest_namespace.update(rs=rs, np=np, pd=pd, torch=torch, acts=planted_activations())
    if any("model" in example.source for example in request.node.dtest.examples):
        from tiny import shared_model

        doctest_namespace["model"] = shared_model()
