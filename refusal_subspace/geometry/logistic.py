"""Balanced L2 logistic regression, for many sets of labels at once, from one Gram matrix.

The weights lie in the span of the prompts, so the logits are `K @ alpha` for the Gram matrix K.
The loss is minimised over `alpha` by conjugate gradients, preconditioned by the inverse of
`I + c K`: the Hessian if every prompt had the same curvature c. That inverse serves every set of
labels, and gives `K @ step` for nothing, so an iteration is one matrix product.
"""

import warnings

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.linalg import lapack
from torch import Tensor

from ..values.errors import TooFewPrompts
from .gram import centred, check_size, gram, is_constant

PENALTY = 0.01
# A constant feature stands in for the intercept, large enough that its penalty is negligible.
INTERCEPT = 10.0
MAX_STEPS = 500


def unit_kernel(products: Float[np.ndarray, "row row"]) -> Float[np.ndarray, "row row"]:
    """Scale a centred Gram matrix to a mean squared norm of 1, and add the intercept."""
    kernel = products.astype(float) / products.diagonal().mean()
    # Rounding leaves a float32 Gram matrix of low rank indefinite, and then there is no minimum.
    np.fill_diagonal(kernel, kernel.diagonal() * (1 + 5e-7 * np.sqrt(len(kernel))))
    return kernel + INTERCEPT


def solve(
    kernel: Float[np.ndarray, "row row"],
    labels: Int[np.ndarray, "problem row"],
    classes: int,
    *,
    penalty: float = PENALTY,
    tolerance: float = 2e-3,
) -> Float[np.ndarray, "logit problem row"]:
    """Dual coefficients of each problem. Two classes have one logit, as in scikit-learn."""
    rows = len(kernel)
    member = (labels == np.arange(classes)[:, None, None]).astype(float)
    weight = (member * rows / (classes * member.sum(-1, keepdims=True).clip(1))).sum(0) / penalty
    target = member[1:] if classes == 2 else member
    curvature = 0.1 / penalty / (classes - 1) ** 0.5
    inverse = _inverse(curvature * kernel + np.eye(rows))

    solved, active = np.zeros_like(target), np.arange(len(labels))
    alpha, logits, step, moved, last = (np.zeros_like(target) for _ in range(5))
    last_size = np.full((len(labels), 1), np.inf)
    for _ in range(MAX_STEPS):
        chance = _chances(logits)
        residual = alpha + weight * (chance - target)
        descent = (residual.reshape(-1, rows) @ inverse).reshape(residual.shape)
        effect = (residual - descent) / curvature
        size = _dot(residual, effect)
        momentum = ((size - _dot(last, effect)) / last_size).clip(0)
        step, moved = momentum * step - descent, momentum * moved - effect
        last, last_size = residual, size

        # A solved problem leaves the batch: more steps would only amplify rounding error.
        going = np.abs(effect).max(axis=(0, 2)) > tolerance
        if not going.all():
            solved[:, active] = alpha
            if not going.any():
                return solved
            active, weight, last_size = active[going], weight[going], last_size[going]
            alpha, logits, step, moved, last, chance, target = (
                state.compress(going, axis=1)
                for state in (alpha, logits, step, moved, last, chance, target)
            )

        # One Newton step along the line. The loss's curvature grows at most exponentially in the
        # change of the logits, so damping by log(1 + change) / change guarantees a decrease.
        expected = chance * moved
        bend = _dot(step, moved) + _dot(weight * expected, moved)
        bend -= (weight * expected.sum(0) ** 2).sum(-1, keepdims=True)
        newton = -_dot(last, moved) / bend
        reach = np.abs(moved).max(axis=(0, 2))[:, None] * min(len(moved), 2)
        length = np.sign(newton) * np.log1p(np.abs(newton) * reach) / reach
        alpha += length * step
        logits += length * moved
    warnings.warn(
        f"Logistic regression did not converge in {MAX_STEPS} steps: raise `penalty`.", stacklevel=2
    )
    solved[:, active] = alpha
    return solved


def fit_logistic(
    x: Float[Tensor, "prompt d_model"], y: ArrayLike, *, penalty: float = PENALTY
) -> tuple[Float[Tensor, "logit d_model"], Float[Tensor, " logit"]]:
    """Fit a class-balanced logistic regression, whose logits are `x @ weight.T + bias`.

    Examples:
        >>> from refusal_subspace.geometry.logistic import fit_logistic
        >>> x = torch.tensor([[0.0, 1.0], [1.0, 1.0], [3.0, 1.0], [4.0, 1.0]])
        >>> weight, bias = fit_logistic(x, [False, False, True, True])
        >>> (x @ weight.T + bias > 0).flatten().tolist()
        [False, False, True, True]

    Args:
        x: The features, in any scale.
        y: A class for each prompt. Two classes get one logit, for the greater; more get one each,
            in sorted order.
        penalty: scikit-learn's `1 / C`, once `x` is centred and scaled to a mean squared norm of 1.
    """
    names, labels = np.unique(np.asarray(y), return_inverse=True)
    if len(labels) != len(x):
        raise ValueError(f"Got {len(x)} prompts and {len(labels)} labels: pass one for each.")
    if len(names) < 2:
        raise TooFewPrompts(f"A classifier needs 2 classes, and the labels hold {names.tolist()}.")
    check_size(len(x), "Logistic regression")
    values = x.detach().cpu().double().numpy()
    if is_constant(values):
        raise ValueError("Every prompt has the same activation: fit at another layer.")
    spread = centred(values)
    products = gram(spread)
    alpha = solve(unit_kernel(products), labels[None], len(names), penalty=penalty, tolerance=1e-5)
    weight = alpha[:, 0] @ spread / products.diagonal().mean()
    bias = INTERCEPT * alpha[:, 0].sum(-1) - weight @ values.mean(0)
    return torch.from_numpy(weight).float(), torch.from_numpy(bias).float()


def _inverse(matrix: Float[np.ndarray, "row row"]) -> Float[np.ndarray, "row row"]:
    factor, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
    if failed:
        raise ValueError("Logistic regression is too ill-conditioned to solve: raise `penalty`.")
    upper = lapack.dpotri(factor, overwrite_c=True)[0]
    inverse = upper + upper.T
    np.fill_diagonal(inverse, upper.diagonal())
    return inverse


def _chances(logits: Float[np.ndarray, "logit problem row"]) -> np.ndarray:
    if len(logits) == 1:
        return (1 + np.tanh(logits / 2)) / 2
    odds = np.exp(logits - logits.max(0))
    return odds / odds.sum(0)


def _dot(a: np.ndarray, b: np.ndarray) -> Float[np.ndarray, "problem 1"]:
    return np.einsum("lpr,lpr->p", a, b)[:, None]
