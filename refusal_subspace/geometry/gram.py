"""The Gram matrix of one layer, and what follows from it.

Residual streams share a mean far larger than their spread, so products are taken only after
centring. They are taken in NumPy, whose `x @ x.T` computes one triangle and mirrors it.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse.linalg import LinearOperator, eigsh

from .threads import scipy_pool

MAX_PROMPTS = 6000
# Up to this size a full eigendecomposition is quicker than Lanczos iteration.
DENSE = 100
BLOCK = 256


def check_size(prompts: int, what: str) -> None:
    if prompts > MAX_PROMPTS:
        raise ValueError(
            f"{what} compares every pair of prompts, so it takes at most {MAX_PROMPTS:,} and got "
            f"{prompts:,}. Pass a sample, such as "
            "acts.take(np.random.default_rng(0).permutation(len(acts))[:3000])."
        )


def is_constant(x: Float[np.ndarray, "row d_model"]) -> bool:
    """Whether all rows are the same, up to float32 rounding."""
    rounding = 1e-6 * np.abs(x[0]).max()
    return all(np.abs(row - x[0]).max() <= rounding for row in x[::-1])


def mean(x: Float[np.ndarray, "row d_model"]) -> Float[np.ndarray, " d_model"]:
    return x.mean(0, dtype=np.float64)


def centred(x: Float[np.ndarray, "row d_model"]) -> Float[np.ndarray, "row d_model"]:
    return x - mean(x).astype(x.dtype)


def blocks(x: np.ndarray) -> list[np.ndarray]:
    """Views of a few rows each, so that a linear pass never copies a whole layer."""
    return np.split(x, range(BLOCK, len(x), BLOCK))


def gram(x: Float[np.ndarray, "row d_model"]) -> Float[np.ndarray, "row row"]:
    return x @ x.T


def squared_distances(products: Float[np.ndarray, "row row"]) -> Float[np.ndarray, "row row"]:
    norms = products.diagonal()
    squared = np.add.outer(norms, norms)
    squared -= 2 * products
    return squared.clip(0, out=squared)


def double_centred(matrix: Float[np.ndarray, "row row"]) -> Float[np.ndarray, "row row"]:
    """The Gram matrix of the same rows, centred on their own mean."""
    matrix = matrix - matrix.mean(0)
    matrix -= matrix.mean(1, keepdims=True)
    return matrix


def top_eigen(
    matrix: Float[np.ndarray, "row row"] | LinearOperator, count: int
) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count row"]]:
    """The largest eigenvalues of a symmetric matrix, in falling order, and their vectors."""
    size = matrix.shape[0]
    if size <= max(DENSE, 2 * count):
        values, vectors = np.linalg.eigh(matrix @ np.eye(size, dtype=matrix.dtype))
    else:
        start = np.random.default_rng(0).standard_normal(size, dtype=matrix.dtype)
        with scipy_pool().limit(limits=1):  # Its spinning would halve NumPy's speed.
            values, vectors = eigsh(
                matrix, count, which="LA", v0=start, ncv=2 * count + 6, tol=1e-6
            )
    return values[::-1][:count], vectors.T[::-1][:count]


def principal_axes(
    x: Float[np.ndarray, "row d_model"], count: int, *, centre: bool = False
) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count d_model"]]:
    """The leading squared singular values of `x`, and its right singular vectors.

    Lanczos iteration touches `x` only through products, so time is linear in its rows. To
    `centre` there needs no copy: only one factor of each product keeps the mean, so the error is
    that of rounding `x` itself.
    """
    width = x.shape[1]
    if len(x) <= min(DENSE, width):
        x = centred(x) if centre else x
        values, left = top_eigen(gram(x), count)
        axes = left @ x
        axes /= np.linalg.norm(axes, axis=1, keepdims=True).clip(np.finfo(x.dtype).tiny)
    else:

        def scatter(v: np.ndarray) -> np.ndarray:
            along = x @ v
            if centre:
                along = centred(centred(along))  # Twice, as the first leaves the mean's rounding.
            return x.T @ along

        operator = LinearOperator((width, width), scatter, matmat=scatter, dtype=x.dtype)
        values, axes = top_eigen(operator, count)
    return values, axes * np.array([[sign_of(axis)] for axis in axes], dtype=x.dtype)


def sign_of(vector: Float[np.ndarray, " d_model"]) -> float:
    """The sign that makes the largest entry positive."""
    return 1.0 if vector[np.abs(vector).argmax()] >= 0 else -1.0


def cosine_of(u: Float[np.ndarray, " d_model"], v: Float[np.ndarray, " d_model"]) -> float:
    return float(np.clip(u @ v / (np.linalg.norm(u) * np.linalg.norm(v)), -1, 1))


def row_codes(x: Float[np.ndarray, "row d_model"]) -> Int[np.ndarray, " row"]:
    """Number the distinct rows, in order of first appearance."""
    if len(np.unique(x[:, :: max(1, x.shape[1] // 8)], axis=0)) == len(x):
        return np.arange(len(x))
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in x])
