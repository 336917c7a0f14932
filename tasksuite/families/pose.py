"""Regression of the rotation angle of an unseen object."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from tasksuite import spaces
from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.options import Count, Natural, parse_list
from tasksuite.protocol import Family, Indices, Round, Spec, get_wrapper_defaults
from tasksuite.readers.paths import validate_path_exists
from tasksuite.sampling.item_transforms import convert_images
from tasksuite.sampling.pool_family import PoolFamily, samples_pool_classes
from tasksuite.sampling.unit_ids import compute_unit_ids


def _is_family_name(name: str) -> bool:
    return name in registry.TARGETS["family"] or registry.get_reference_file(name) is not None


def _make_name_absolute(name: str) -> str:
    """Return a family name or a path in a form that does not depend on the working directory."""
    return str(registry.make_absolute(name) if _is_family_name(name) else Path(name).expanduser().resolve())


def _parse_integers(value: Any) -> list[int]:
    return [int(item) for item in parse_list(value)]


def _build_object_family(name: str) -> Family | None:
    """Build the family that `name` refers to, with its default options. Return None if it is a function."""
    if not _is_family_name(name):
        validate_path_exists(Path(name))
        return UserDataFamily(path=name)
    target = registry.resolve_name("family", name)
    if isinstance(target, type) and issubclass(target, PoolFamily):
        try:
            return target()
        except TypeError as error:
            raise UsageError(
                f"family.objects={name} cannot be constructed: {error}. Give every option of that family a default."
            ) from None
    return target if isinstance(target, Family) else None


ImageShape = Annotated[tuple[Literal[1, 3], Count], BeforeValidator(_parse_integers)]


@dataclass(frozen=True)
class Pose(Family):
    """The rotation angle of an unseen object, from a few views with their angles (after Yin et al. 2020).

    An object is one image of a class of the split, under a circular mask. Each episode has a random reference angle,
    so an image alone does not determine its target. Targets are in radians, anticlockwise.
    """

    shots: Natural = 5
    queries: Count = 10
    """The number of query views in an episode."""
    objects: Annotated[str, AfterValidator(_make_name_absolute)] = "omniglot"
    """The source of the objects: a classification family with square images, or a directory of class directories."""
    reach: Annotated[float, Field(gt=0, le=180)] = 90.0
    """The maximum absolute rotation from the reference angle, in degrees."""
    shape: ImageShape | None = None
    """The channel count and the side of the images, as `CHANNELS,SIDE`. By default, those of `objects`."""

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with `options`. New `objects` also set `shape`, so that a run loads without their data."""
        family = super().with_options(options)
        if family.objects == self.objects or "shape" in options:
            return family
        image_batch = spaces.create_dummy_batch(family.object_family.spec.inputs, 1)
        return family.with_options({"shape": list(image_batch.shape[1:3])})

    @cached_property
    def object_family(self) -> PoolFamily:
        """The family that `objects` names."""
        family = _build_object_family(self.objects)
        if family is not None and samples_pool_classes(family) and not get_wrapper_defaults(family):
            space = family.spec.inputs
            if spaces.is_image(space) and space.shape[1] == space.shape[2]:
                return family
        raise UsageError(f"family.objects needs classes of square images, which {self.objects} lacks.")

    @property
    def supports_device_sampling(self) -> bool:
        """Whether training may sample episodes on a GPU, which needs the objects' images there."""
        return self.object_family.pool("train").can_move_to_device

    @property
    def spec(self) -> Spec:
        return Spec(spaces.images(*self.shape) if self.shape else self.object_family.spec.inputs, spaces.values())

    def get_caveat(self, split: str) -> str:
        """Return the caveat of the objects' data set."""
        return self.object_family.get_caveat(split)

    def get_sampling_units(self, split: str, indices: Indices) -> Tensor:
        """Return the ID of the class from which each episode takes its object."""
        unit_ids = compute_unit_ids(self.object_family.pool(split), self.object_family.get_source_name)
        task, _ = self.streams(split, indices)
        return unit_ids[task.below(len(unit_ids))]

    def episodes(self, split: str, indices: Indices) -> Round:
        task, data = self.streams(split, indices)
        pool = self.object_family.pool(split).to(task.keys.device)
        class_indices = task.below(len(pool.sizes))
        images = pool.take(pool.starts[class_indices] + task.fork("item").below(pool.sizes[class_indices]))
        if self.shape:
            images = convert_images(images, (*self.shape, self.shape[1]))
        y = data.each(self.queries + self.shots).uniform(-1, 1) * math.radians(self.reach)
        reference_angles = task.fork("zero").uniform(0, 2 * math.pi)
        x = _render_views(images, (y + reference_angles[:, None]).float())
        query_x, support_x = x.tensor_split([self.queries], 1)
        query_y, support_y = y.float()[..., None].tensor_split([self.queries], 1)
        return Round.labelled(support_x, support_y, query_x, query_y)


def _render_views(images: Tensor, angles: Tensor) -> Tensor:
    """Rotate each image by each of its `angles`, in radians, and apply a circular mask.

    `images` has shape `task channel side side`, `angles` has shape `task view`, and the result has shape `task view
    channel side side`.
    """
    side = images.shape[-1]
    grid_x = (torch.arange(side, device=angles.device) * 2 + 1) / side - 1
    grid_y = grid_x[:, None]
    cos = angles[..., None, None].cos()
    sin = angles[..., None, None].sin()
    grid = torch.stack([cos * grid_x - sin * grid_y, sin * grid_x + cos * grid_y], -1).flatten(1, 2)
    views = functional.grid_sample(images, grid, "bicubic", "border", align_corners=False).clamp(0, 1)
    circular_mask = grid_x**2 + grid_y**2 <= 1  # The corners of a rotated square would reveal its angle.
    return views.unflatten(2, (-1, side)).transpose(1, 2) * circular_mask
