"""Transforms of single inputs: image conversion, affine warps, noise and quantization."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from operator import methodcaller
from typing import Annotated

import torch
from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from tasksuite.core.rng import Stream
from tasksuite.options import NonNegative, Positive
from tasksuite.protocol import Episode, Family, Indices, Spec
from tasksuite.protocol.runner import map_items
from tasksuite.rl.trial import Trial
from tasksuite.sampling.item_transforms import add_gaussian_noise, convert_images, hash_items
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.sampling.pools import Pool
from tasksuite.wrappers.base import FamilyWrapper, transform_episode
from tasksuite.wrappers.requirements import (
    can_convert_images,
    can_warp_images,
    get_input_bounds,
    has_numeric_inputs,
    has_unit_images,
)

_REQUIREMENTS = {
    "input_noise": (has_numeric_inputs, "numeric inputs"),
    "scale": (can_warp_images, "images with no masks"),
    "shear": (can_warp_images, "images with no masks"),
    "image": (can_convert_images, "grey or colour images with no masks"),
    "levels": (has_unit_images, "images with values from 0 to 1"),
}


def warp_images(x: Tensor, scale: float, shear: float) -> Tensor:
    """Apply an affine transform about the image centre, with border padding.

    Args:
        x: Images, of shape `item channel height width`.
        scale: The magnification.
        shear: The horizontal displacement of a row per unit of its height above the centre.

    Returns:
        Images of the same shape.
    """
    if len(x) == 0:
        return x
    inverse_transform = torch.tensor([[1.0, shear, 0.0], [0.0, 1.0, 0.0]]) / scale
    grid = functional.affine_grid(inverse_transform[None], [1, *x.shape[1:]], align_corners=False)
    return functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode="border", align_corners=False)


@dataclass(frozen=True)
class _ItemTransform:
    """A hashable function that converts, warps, perturbs and quantizes a batch of shape `item ...`.

    The noise is seeded by each item's content, so it does not depend on the ways or shots.
    """

    image_shape: tuple[int, ...] | None
    scale: float
    shear: float
    noise_std: float
    bounds: tuple[float, float]
    levels: int | None

    def __call__(self, x: Tensor) -> Tensor:
        # The hash is computed first, because the rounding errors of interpolation would change it.
        noise_stream = Stream.of("input noise", hash_items(x, 1)) if self.noise_std else None
        if self.image_shape:
            x = convert_images(x, self.image_shape)
        if self.scale != 1 or self.shear:
            x = warp_images(x, self.scale, self.shear)
        if noise_stream is not None:
            x = add_gaussian_noise(x, self.noise_std, noise_stream)
        x = x.clamp(*self.bounds)
        if self.levels:
            x = (x * (self.levels - 1)).round() / (self.levels - 1)
        return x


@lru_cache(maxsize=16)
def _append_transform(pool: Pool, transform: _ItemTransform) -> Pool:
    """Return a copy of `pool` that also applies `transform` to its items.

    Equal arguments give the same object, because embeddings are cached by the identity of their pool.
    """
    previous_transform = pool.transform
    if previous_transform is None:
        return replace(pool, transform=transform)
    return replace(pool, transform=lambda x: transform(previous_transform(x)))


@dataclass(frozen=True, kw_only=True)
class InputWrapper(FamilyWrapper):
    """Converts, warps, perturbs and quantizes each input, in that order.

    These are one wrapper because the noise is seeded by the input before conversion, and is added after the warp.
    """

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        input_noise: NonNegative = 0.0
        """For numeric inputs, the standard deviation of Gaussian noise on every input, which is then clipped to its
        space. An item has the same noise in every episode. With rewards, it is resampled at every step, and does not
        affect `oracle`."""
        scale: Positive = 1.0
        """Magnification of images about their centre."""
        shear: Annotated[float, Field(allow_inf_nan=False)] = 0.0
        """Horizontal shear of images: each row moves by this multiple of its height above the centre."""
        image: Annotated[str, Field(pattern=r"^[13]x[1-9]\d{0,2}x[1-9]\d{0,2}$")] | None = None
        """Shape to which images are converted, as channels, height and width: for example `1x28x28`. RGB becomes ITU-R
        601 luma, greyscale is repeated, and the uncropped image is resized bilinearly with antialiasing."""
        levels: Annotated[int, Field(ge=2, le=256)] | None = None
        """Number of intensity levels to which images are quantized."""

    options: Options

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        is_supported, requirement = _REQUIREMENTS[option_name]
        return None if is_supported(family.spec) else requirement

    @property
    def spec(self) -> Spec:
        spec = self.base.spec
        if self.options.image is None:
            return spec
        image_shape = tuple(map(int, self.options.image.split("x")))
        return replace(spec, inputs=Box(*get_input_bounds(spec), image_shape))

    @cached_property
    def _transform(self) -> _ItemTransform:
        base_spec = self.base.spec
        return _ItemTransform(
            # The shape is set even without `image`, because the queries of `query_from` may have another.
            image_shape=self.spec.inputs.shape if can_convert_images(base_spec) else None,
            scale=self.options.scale,
            shear=self.options.shear,
            noise_std=self.options.input_noise,
            bounds=get_input_bounds(base_spec),
            levels=self.options.levels,
        )

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = get_sampling_plan(self.base, split)
        return None if plan is None else plan._replace(pool=_append_transform(plan.pool, self._transform))

    def episodes(self, split: str, indices: Indices) -> Episode:
        episode = self.base.episodes(split, indices)
        transform = self._transform
        if isinstance(episode, Trial):  # A revisited state must get new noise, so the trial samples it at each step.
            episode.noise_std = transform.noise_std
            transform = replace(transform, noise_std=0.0)
        transform_inputs = methodcaller("with_inputs", partial(map_items, transform))
        return transform_episode(episode, evidence=transform_inputs, query=transform_inputs)
