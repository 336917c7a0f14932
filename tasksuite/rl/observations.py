"""Converts an environment's observations to a learner's inputs: an index, a vector or an image."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tuple,
    flatdim,
    flatten,
    flatten_space,
)

from tasksuite.core.errors import UsageError

MAX_COLOR_CHANNELS = 4
MIN_IMAGE_SIDE = 16  # Below this, the shape alone does not show that an array is an image.


class ObservationConverter(NamedTuple):
    """A learner's input space, and the function that maps an environment's observations into it."""

    space: Box | Discrete
    convert: Callable[[Any], Any]  # Maps one observation to an element of `space`, up to its dtype.


class WrapperHints(NamedTuple):
    """What an environment's wrappers imply about its observations: the frame stack's shape, and if they are images."""

    stack_shape: tuple[int, ...] = ()  # The sizes of its frame stacks, outermost first.
    wraps_images: bool = False  # Whether a wrapper receives images of bytes.


class _ImageLayout(NamedTuple):
    frame_shape: tuple[int, ...]  # The last two or three axes. Any earlier axes are frame stacks.
    channels_last: bool


def has_channels_last(space: Space[Any]) -> bool:
    """Return whether `space` holds `height width channel` images of bytes."""
    shape = space.shape or ()
    return isinstance(space, Box) and space.dtype == np.uint8 and len(shape) == 3 and shape[2] <= MAX_COLOR_CHANNELS


def create_float_box(low: np.ndarray, high: np.ndarray) -> Box:
    """Return a float32 Box. Bounds beyond the range of float32 become infinite."""
    with np.errstate(over="ignore"):
        return Box(low.astype(np.float32), high.astype(np.float32))


def get_space_signature(space: Space[Any]) -> Any:
    """Return the properties of `space` that must be equal in every task. They exclude the bounds of a Box."""
    if isinstance(space, Dict):
        return [(name, get_space_signature(subspace)) for name, subspace in space.spaces.items()]
    if isinstance(space, Tuple):
        return [get_space_signature(subspace) for subspace in space.spaces]
    return (space.shape, space.dtype.kind) if isinstance(space, Box) else space


def _get_subspaces(space: Dict | Tuple) -> dict[Any, Space[Any]]:
    return dict(space.spaces) if isinstance(space, Dict) else dict(enumerate(space.spaces))


def _validate_fixed_size(space: Space[Any], root_space: Space[Any]) -> None:
    if isinstance(space, Dict | Tuple):
        for subspace in _get_subspaces(space).values():
            _validate_fixed_size(subspace, root_space)
    elif not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise UsageError(
            f"Observations in {root_space} are not supported, because {type(space).__name__} has no fixed "
            "size. Convert them to a Box with gymnasium.wrappers.TransformObservation."
        )


def _has_bounds(space: Box, high: float) -> bool:
    """Return whether every element of `space` ranges from 0 to `high`."""
    return bool((space.low == 0).all() and (space.high == high).all())


def _infer_image_layout(space: Box, hints: WrapperHints) -> _ImageLayout | None:
    """Return the layout of an image or of a stack of images, or None for any other array."""
    shape = space.shape
    if shape[: len(hints.stack_shape)] == hints.stack_shape:
        shape = shape[len(hints.stack_shape) :]
    if len(shape) < 2:
        return None
    has_byte_range = _has_bounds(space, 255)
    if len(shape) == 2:
        is_grayscale = hints.wraps_images or (has_byte_range and min(shape) >= MIN_IMAGE_SIDE)
        return _ImageLayout(shape, channels_last=False) if is_grayscale else None

    frame_shape = shape[-3:]
    first_size, middle_size, last_size = frame_shape
    if len(shape) == 3 and space.dtype == np.uint8 and last_size <= MAX_COLOR_CHANNELS:
        return _ImageLayout(frame_shape, channels_last=True)
    if len(shape) == 3 and first_size <= MAX_COLOR_CHANNELS:
        return _ImageLayout(frame_shape, channels_last=False)
    # Two equal sides are the height and the width. Otherwise the channel axis is the shorter end.
    channels_last = middle_size != last_size and (first_size == middle_size or last_size < first_size)
    min_side = min(middle_size, first_size if channels_last else last_size)
    has_pixel_range = has_byte_range or _has_bounds(space, 1)
    if hints.wraps_images or (has_pixel_range and min_side >= MIN_IMAGE_SIDE):
        return _ImageLayout(frame_shape, channels_last)
    return None


def is_byte_image(space: Space[Any], hints: WrapperHints) -> bool:
    """Return whether `space` holds images, or stacks of images, with pixel values from 0 to 255."""
    return isinstance(space, Box) and _has_bounds(space, 255) and _infer_image_layout(space, hints) is not None


def _create_image_converter(space: Box, layout: _ImageLayout, scale: int) -> ObservationConverter:
    height, width = layout.frame_shape[:2] if layout.channels_last else layout.frame_shape[-2:]

    def convert_image(observation: Any) -> np.ndarray:
        pixels = np.asarray(observation)
        if pixels.shape != space.shape:
            raise UsageError(f"The environment returned an observation of shape {pixels.shape}, not in {space}.")
        if layout.channels_last:
            pixels = np.moveaxis(pixels, -1, -3)
        return pixels.reshape(-1, height, width) / scale

    return ObservationConverter(create_float_box(convert_image(space.low), convert_image(space.high)), convert_image)


def _create_vector_converter(space: Space[Any]) -> ObservationConverter:
    flat_space = flatten_space(space)
    assert isinstance(flat_space, Box)
    # For a Box, Gymnasium's `flatten` casts to the space's dtype, which would turn a NaN into an integer.
    convert = np.ravel if isinstance(space, Box) else partial(flatten, space)
    return ObservationConverter(create_float_box(flat_space.low, flat_space.high), convert)


def _get_pixel_scale(space: Box) -> int:
    return 255 if space.dtype == np.uint8 or _has_bounds(space, 255) else 1


def _list_flat_scales(space: Space[Any], hints: WrapperHints) -> np.ndarray:
    """Return the divisor of each entry of `flatten(space, observation)`, which is 1 outside images."""
    if isinstance(space, Dict | Tuple):
        return np.concatenate([_list_flat_scales(subspace, hints) for subspace in _get_subspaces(space).values()])
    if isinstance(space, Box) and _infer_image_layout(space, hints):
        return np.full(math.prod(space.shape), _get_pixel_scale(space))
    return np.ones(flatdim(space))


def _create_composite_converter(space: Dict | Tuple, hints: WrapperHints) -> ObservationConverter:
    """Return a converter that flattens a Dict or a Tuple to a vector, unless its only entry is an image."""
    subspaces = _get_subspaces(space)
    if len(subspaces) == 1:
        ((key, subspace),) = subspaces.items()
        inner = create_converter(subspace, hints)
        if len(inner.space.shape or ()) == 3:
            return ObservationConverter(inner.space, lambda observation: inner.convert(observation[key]))
    flat = _create_vector_converter(space)
    assert isinstance(flat.space, Box)
    scales = _list_flat_scales(space, hints)
    scaled_space = create_float_box(flat.space.low / scales, flat.space.high / scales)
    return ObservationConverter(scaled_space, lambda observation: flat.convert(observation) / scales)


def create_converter(space: Space[Any], hints: WrapperHints) -> ObservationConverter:
    """Create the converter for an observation space.

    A Discrete becomes an index from 0. An image becomes `channel height width`, with stacked frames along the
    channel axis, oldest first, and pixel values of 0 to 255 scaled to 0 to 1. Anything else becomes one vector, in
    which discrete parts are one-hot and images are scaled in the same way.

    Args:
        space: The environment's observation space.
        hints: The result of `get_wrapper_hints`, which resolves shapes that could be an image or a plain array.

    Raises:
        UsageError: If an observation does not have a fixed number of values.
    """
    _validate_fixed_size(space, space)
    if isinstance(space, Discrete):
        return ObservationConverter(Discrete(int(space.n)), lambda observation: observation - space.start)
    if isinstance(space, Dict | Tuple):
        return _create_composite_converter(space, hints)
    if isinstance(space, Box):
        layout = _infer_image_layout(space, hints)
        if layout is not None:
            return _create_image_converter(space, layout, _get_pixel_scale(space))
    return _create_vector_converter(space)


def create_version_1_converter(space: Space[Any]) -> ObservationConverter:
    """Create the legacy converter of `adapter_version=1`, which treats only arrays with three axes as images.

    Runs saved in format version 1 were trained with it.
    """
    if isinstance(space, Discrete):
        return create_converter(space, WrapperHints())
    _validate_fixed_size(space, space)
    if isinstance(space, Box) and len(space.shape) == 3:
        layout = _ImageLayout(space.shape, has_channels_last(space))
        if layout.channels_last or space.shape[0] <= MAX_COLOR_CHANNELS:
            return _create_image_converter(space, layout, 255 if space.dtype == np.uint8 else 1)
    return _create_vector_converter(space)
