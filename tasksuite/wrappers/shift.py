"""Covariate shift between the support and the queries."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.options import NonNegative
from tasksuite.protocol import Episode, Family, Indices, Query
from tasksuite.sampling.item_transforms import sample_gaussian
from tasksuite.wrappers.base import FamilyWrapper, transform_episode
from tasksuite.wrappers.requirements import get_input_bounds, has_numeric_inputs


def shift_inputs(x: Tensor, std: float, task_stream: Stream, bounds: tuple[float, float]) -> Tensor:
    """Add one Gaussian offset per task to `x`, of shape `task item ...`, and clamp the result to `bounds`.

    For images the offset is upsampled from 4 x 4 values, so it is smooth, like uneven lighting.
    """
    item_shape = x.shape[2:]
    stream = task_stream.fork("shift")
    if len(item_shape) == 3:
        coarse_offset = sample_gaussian(stream, (item_shape[0], 4, 4))
        offset = functional.interpolate(coarse_offset, item_shape[1:], mode="bilinear")
    else:
        offset = sample_gaussian(stream, item_shape)
    return (x + std * offset[:, None]).clamp(*bounds)


@dataclass(frozen=True, kw_only=True)
class ShiftWrapper(FamilyWrapper):
    """Adds one random offset per task to the query inputs, which simulates covariate shift.

    It has no sampling plan (episodes as pool indices), because an item's embedding then depends on its task.
    """

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        shift: NonNegative = 0.0
        """Covariate shift of numeric inputs: the standard deviation of one Gaussian offset that is added to all queries
        of a task, and not to its support. For images the offset is spatially smooth."""

    options: Options

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        spec = family.spec
        return None if spec.feedback == "labels" and has_numeric_inputs(spec) else "labelled numeric inputs"

    def episodes(self, split: str, indices: Indices) -> Episode:
        task_stream, _ = self.streams(split, indices)
        bounds = get_input_bounds(self.spec)

        def shift_query(query: Query) -> Query:
            return query._replace(x=shift_inputs(query.x, self.options.shift, task_stream, bounds))

        return transform_episode(self.base.episodes(split, indices), query=shift_query)
