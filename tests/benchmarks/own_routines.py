"""How much of a real call does each hand-written routine save, against the stock one?

python tests/benchmarks/own_routines.py [--only model|geometry]
"""

import argparse
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import geometry_speed
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from sklearn.decomposition import PCA
from timing import timed

import refusal_subspace as rs
from refusal_subspace.geometry import gram, isomap, unsupervised
from refusal_subspace.model.tree import layout


def report(routine, call, ours, stock):
    print(
        f"| {routine} | {call} | {ours:.3g} s | {stock:.3g} s | {1 - ours / stock:.0%} |",
        flush=True,
    )


def model():
    ours = rs.load("HuggingFaceTB/SmolLM2-360M-Instruct", rs.CAUTIOUS_SYSTEM, "float32", "cpu")
    prompts = rs.data.sample(rs.data.builtin(), 8)
    calls = {
        "generate, 1 prompt": partial(ours.generate, prompts[:1]),
        "generate, 8 prompts": partial(ours.generate, prompts),
        "capture, 8 prompts": partial(ours.capture, prompts),
    }
    packed = {name: timed(call)[1] for name, call in calls.items()}
    ours.hf.eval()  # Reaching the modules unpacks them.
    layout.lend_copies = lambda *_: None
    for name, call in calls.items():
        report("16-bit CPU kernel", name, packed[name], timed(call)[1])


def stock_paths(lengths, edges):
    return dijkstra(csr_array(np.where(edges, lengths, 0))).astype(lengths.dtype)


def stock_axes(x, count, centre):
    pca = PCA(count, svd_solver="arpack").fit(x)
    return pca.singular_values_**2, pca.components_


def stock_distinct(x):
    return np.unique(x, axis=0, return_index=True, return_inverse=True)[1:]


def geometry():
    free = SimpleNamespace(limit=lambda limits: nullcontext())
    swaps = {
        "Shortest paths": (rs.isomap_direction, isomap, "_shortest_paths", stock_paths),
        "Finding repeated rows": (rs.isomap_direction, unsupervised, "distinct", stock_distinct),
        "Lanczos iteration": (rs.pca_direction, unsupervised, "principal_axes", stock_axes),
        "One SciPy thread": (rs.pca_direction, gram, "scipy_pool", lambda: free),
    }
    for prompts, layers in ((270, 8), (3000, 2)):
        acts = geometry_speed.planted(prompts, layers, 4096, 1)
        for routine, (function, *swap) in swaps.items():
            ours = timed(partial(function, acts))[1]
            with patch.object(*swap):
                stock = timed(partial(function, acts))[1]
            report(routine, f"{function.__name__}, {prompts} prompts", ours, stock)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["model", "geometry"])
    for name in parser.parse_args().only or ["model", "geometry"]:
        {"model": model, "geometry": geometry}[name]()
