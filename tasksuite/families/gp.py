"""Regression on functions drawn from Gaussian processes."""

import math
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.families.curves import CurveFamily
from tasksuite.options import Natural, NonNegative
from tasksuite.predictions import Mixture, Normal
from tasksuite.protocol import Indices
from tasksuite.protocol.priors import CurvePrior

KernelKind = Literal["rbf", "matern", "periodic"]
JITTER = 1e-5  # The minimum noise, which keeps the covariance of close points positive definite.
MAX_POINT_COUNT = 12_000  # shots + queries. Their covariance matrix takes 1.1 GiB, and its Cholesky factor as much.
_CHUNK_SIZE = 2**21  # Covariance entries that are computed at once.


def _split_into_chunks(matrix_count: int, matrix_size: int) -> list[slice]:
    """Return slices over `matrix_count` matrices, each with about `_CHUNK_SIZE` entries or else one matrix."""
    chunk_length = max(1, _CHUNK_SIZE // max(1, matrix_size))
    return [slice(start, start + chunk_length) for start in range(0, max(1, matrix_count), chunk_length)]


class Kernel(NamedTuple):
    """A batch of covariance functions. The three tensors have the same shape, written `...` below."""

    kind: KernelKind
    noise: float
    length: Tensor
    scale: Tensor
    period: Tensor

    @staticmethod
    def from_unit_cube(kind: KernelKind, noise: float, points: Tensor) -> Kernel:
        """Map `points`, of shape `... 3`, to hyperparameters. Uniform points give the family's prior."""
        length, scale, period = points.unbind(-1)
        return Kernel(kind, max(noise, JITTER), 0.1 + 0.5 * length, 0.1 + 0.9 * scale, 0.1 + 0.4 * period)

    def select_chunk(self, chunk: slice) -> Kernel:
        """Return the kernels in `chunk` of the leading axis."""
        return self._replace(length=self.length[chunk], scale=self.scale[chunk], period=self.period[chunk])

    def compute_covariance(self, row_x: Tensor, column_x: Tensor) -> Tensor:
        """Return the noise-free covariance between `row_x` and `column_x`, of shape `... row column`.

        `row_x` has shape `... row`, and `column_x` has shape `... column`.
        """
        length = self.length[..., None, None]
        scale = self.scale[..., None, None]
        difference = row_x[..., :, None] - column_x[..., None, :]
        if self.kind == "matern":
            distance = math.sqrt(5) * difference.abs() / length
            return scale**2 * (1 + distance + distance**2 / 3) * torch.exp(-distance)
        if self.kind == "periodic":
            difference = 2 * torch.sin(math.pi * difference / self.period[..., None, None])
        return torch.addcmul(2 * scale.log(), difference.square_(), -0.5 / length**2).exp_()

    def compute_cholesky(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the Cholesky factor of the covariance of `x`, including the observation noise.

        Where `mask` is False, a point is padding, and is treated as independent with variance 1.
        """
        covariance = self.compute_covariance(x, x)
        if mask is not None:
            covariance *= mask[..., None] & mask[..., None, :]
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal += self.noise**2 if mask is None else 1 + mask.to(x.dtype) * (self.noise**2 - 1)
        # Checking for errors would synchronize a GPU, so a failure there gives NaN.
        factor, error_codes = torch.linalg.cholesky_ex(covariance, check_errors=x.is_cpu)
        return factor if x.is_cpu else factor.masked_fill(error_codes[..., None, None] > 0, torch.nan)

    def condition(self, x: Tensor, y: Tensor, mask: Tensor, query: Tensor) -> tuple[Normal, Tensor]:
        """Condition the Gaussian process on a support.

        Args:
            x: The support inputs, of shape `... item`.
            y: The support targets, of shape `... item`.
            mask: True for a valid support item, of shape `... item`.
            query: The query inputs, of shape `... query`.

        Returns:
            The exact predictive distribution, of shape `... query 1`, and the log marginal likelihood of the support
            up to a constant, of shape `...`.
        """
        factor = self.compute_cholesky(x, mask)
        whitened_y = torch.linalg.solve_triangular(factor, (y * mask)[..., None], upper=False)
        cross_covariance = self.compute_covariance(x, query) * mask[..., None]
        whitened_cross = torch.linalg.solve_triangular(factor, cross_covariance, upper=False)
        variance = self.scale[..., None] ** 2 + self.noise**2 - whitened_cross.square().sum(-2)
        half_log_determinant = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_evidence = -0.5 * whitened_y.square().sum((-2, -1)) - half_log_determinant
        return Normal(whitened_cross.mT @ whitened_y, variance.sqrt()[..., None]), log_evidence


class KernelPrior(NamedTuple):
    """The prior over kernels, integrated over 256 Sobol points, or 2,048 for the periodic kernel."""

    kind: KernelKind
    noise: float

    def compute_posterior(self, x: Tensor, y: Tensor, mask: Tensor, query: Tensor) -> Mixture:
        """Return the mixture of each kernel's exact prediction. The shapes are those of `Kernel.condition`."""
        node_count = 2048 if self.kind == "periodic" else 256
        nodes = SobolEngine(3).draw(node_count, dtype=x.dtype).to(x.device) + 0.5 / node_count
        kernels = Kernel.from_unit_cube(self.kind, self.noise, nodes)
        mean = x.new_empty(len(x), node_count, query.shape[1], 1)
        scale = torch.empty_like(mean)
        log_evidence = x.new_empty(len(x), node_count)
        matrix_size = x.shape[1] * (x.shape[1] + query.shape[1])
        for task_index, chunk in product(range(len(x)), _split_into_chunks(node_count, matrix_size)):
            task_data = x[task_index], y[task_index], mask[task_index], query[task_index]
            normal, log_evidence[task_index, chunk] = kernels.select_chunk(chunk).condition(*task_data)
            mean[task_index, chunk] = normal.mean
            scale[task_index, chunk] = normal.scale
        logits = log_evidence[:, None].expand(-1, query.shape[1], -1)
        return Mixture(logits, mean.transpose(1, 2), scale.transpose(1, 2))


@dataclass(frozen=True)
class GaussianProcess(CurveFamily):
    """Functions from Gaussian processes with an RBF, Matérn 5/2 or periodic kernel (Nguyen and Grover 2022).

    A task is a kernel, with a length scale from 0.1 to 0.6, an output scale from 0.1 to 1 and a period from 0.1 to
    0.5. Its function exists only at the sampled points, so another `draw` gives another function of the same kernel.
    """

    input_bound: ClassVar[float] = 2.0

    shots: Natural = 10
    noise: NonNegative = 0.02
    kernel: KernelKind = "rbf"
    """The covariance function: `rbf`, `matern` (5/2) or `periodic`."""

    def __post_init__(self) -> None:
        if self.shots + self.queries > MAX_POINT_COUNT:
            raise UsageError(
                f"gp samples at most {MAX_POINT_COUNT:,} points in an episode, because memory grows with their square; "
                f"got family.shots={self.shots} and family.queries={self.queries}. Lower one of them."
            )

    def prior(self) -> CurvePrior:
        return KernelPrior(self.kernel, self.noise)

    def sample_kernels(self, split: str, indices: Indices) -> Kernel:
        """Return the true kernel of each task, for measuring an oracle. Learners have no access to it."""
        task, _ = self.streams(split, indices)
        return self._sample_task_kernels(task)

    def _sample_task_kernels(self, task: Stream) -> Kernel:
        return Kernel.from_unit_cube(self.kernel, self.noise, task.each(3).uniform().reshape(-1, 3))

    def evaluate_curve(self, task: Stream, x: Tensor, point: Stream) -> Tensor:
        # The Cholesky factor is triangular, so appending points does not change the values of the previous ones.
        kernels = self._sample_task_kernels(task)._replace(noise=JITTER)
        white_noise = point.normal()[..., None]
        values = [
            kernels.select_chunk(chunk).compute_cholesky(x[chunk]) @ white_noise[chunk]
            for chunk in _split_into_chunks(len(x), x.shape[1] ** 2)
        ]
        return torch.cat(values)[..., 0]
