"""Iterative solvers for large supports with sparse features, such as n-gram counts.

Their time is linear in the number of nonzero features. `RidgeSolver`'s is cubic up to the number of features. They
are not differentiable, so training never uses them.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite.agents.linear.solver import LinearModel
from tasksuite.protocol import Evidence

_MIN_SIZE = 512  # Below this many items or features, factorising is as fast.
_MAX_DENSITY = 0.25
_RIDGE_TOLERANCE = 1e-6  # of the residual, relative to the right-hand side


def is_large_and_sparse(support: Evidence) -> bool:
    """Return whether the solvers of this module suit `support`, and no gradient is needed."""
    x = support.x
    if torch.is_grad_enabled() or not x.is_cpu or min(x.shape[1:]) <= _MIN_SIZE:
        return False
    return bool(support.mask.any(1).all()) and int(x.count_nonzero()) <= _MAX_DENSITY * x.numel()


def _create_product(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies the sparse matrix with `values` at (`rows`, `columns`) by a dense matrix.

    It uses `embedding_bag`, which is 3 times as fast as `sparse.mm`.
    """
    order = rows.argsort(stable=True)
    offsets = torch.searchsorted(rows[order], torch.arange(row_count))
    columns = columns[order]
    values = values[order]
    return lambda dense: functional.embedding_bag(columns, dense, offsets, mode="sum", per_sample_weights=values)


class _CentredMatrix:
    """One task's valid features minus their mean, of shape `item feature`. It stores only the nonzero features."""

    def __init__(self, x: Tensor, valid_mask: Tensor) -> None:
        x = x if valid_mask.all() else x[valid_mask]
        rows, columns = x.nonzero(as_tuple=True)
        values = x[rows, columns]
        self.mean = x.mean(0, keepdim=True)
        self._multiply = _create_product(rows, columns, values, len(x))
        self._multiply_transposed = _create_product(columns, rows, values, x.shape[1])

    def apply_matrix(self, weights: Tensor) -> Tensor:
        return self._multiply(weights) - self.mean @ weights

    def apply_transpose(self, residuals: Tensor) -> Tensor:
        return self._multiply_transposed(residuals) - self.mean.mT * residuals.sum(0)


def _fit_tasks(support: Evidence, fit_task: Callable[[_CentredMatrix, Tensor, Tensor], LinearModel]) -> LinearModel:
    tasks = zip(support.x, support.mask, support.one_hot(), support.ways, strict=True)
    fits = [fit_task(_CentredMatrix(x, valid_mask), y[valid_mask], ways) for x, valid_mask, y, ways in tasks]
    return LinearModel(*(torch.stack(tensors) for tensors in zip(*fits, strict=True)))


def fit_sparse_ridge(support: Evidence, penalty: float) -> LinearModel:
    """Fit ridge regression to each task's one-hot labels, by conjugate gradients on the normal equations."""
    from scipy.sparse.linalg import LinearOperator, cg

    def fit_task(matrix: _CentredMatrix, y: Tensor, ways: Tensor) -> LinearModel:
        target = matrix.apply_transpose(y)

        def apply_normal_matrix(vector: object) -> object:
            weights = torch.as_tensor(vector).view_as(target)
            return (matrix.apply_transpose(matrix.apply_matrix(weights)) + penalty * weights).flatten().numpy()

        right_side = target.flatten().numpy()
        operator = LinearOperator((target.numel(), target.numel()), apply_normal_matrix, dtype=right_side.dtype)
        solution, _ = cg(operator, right_side, rtol=_RIDGE_TOLERANCE, maxiter=10 * len(target))
        return LinearModel(matrix.mean, torch.from_numpy(solution).view_as(target), y.mean(0, keepdim=True))

    return _fit_tasks(support, fit_task)


def fit_sparse_logistic(support: Evidence, penalty: float, max_iterations: int) -> LinearModel:
    """Minimise each task's summed cross-entropy plus `penalty / 2` times the squared weights, by L-BFGS."""

    def fit_task(matrix: _CentredMatrix, y: Tensor, ways: Tensor) -> LinearModel:
        weights = y.new_zeros(matrix.mean.shape[1], y.shape[1])
        intercept = y.new_zeros(1, y.shape[1])

        def compute_loss() -> float:
            logits = (matrix.apply_matrix(weights) + intercept).masked_fill(~ways, -1e9)
            log_probs = logits.log_softmax(-1)
            residuals = log_probs.exp() - y
            weights.grad = matrix.apply_transpose(residuals) + penalty * weights
            intercept.grad = residuals.sum(0, keepdim=True)
            cross_entropy = -(log_probs * y).sum(dtype=torch.float64)
            return float(cross_entropy + penalty / 2 * weights.square().sum(dtype=torch.float64))

        optimizer = torch.optim.LBFGS(
            [weights, intercept],
            max_iter=max_iterations,
            tolerance_change=1e-5,
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(torch.no_grad()(compute_loss))
        return LinearModel(matrix.mean, weights.detach(), intercept.detach())

    return _fit_tasks(support, fit_task)
