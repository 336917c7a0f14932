"""Reads a user's images with their segmentation masks or point annotations."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import tasksuite as ts
from tasksuite import reading

_IMAGE_DIRECTORY_NAMES = {"image", "images", "img"}
_MASK_DIRECTORY_NAMES = {"label", "labels", "mask", "masks"}
_POINT_TABLE_STEM = "points"
# A label map has few distinct values, some of them small. An antialiased binary mask has more.
_MAX_LABEL_COLOUR_COUNT = 24
_MAX_LABEL_LEVEL_COUNT = 5
_LABEL_VALUE_LIMIT = 32
_MAX_ROUNDED_FRACTION = 0.1  # Of an object's pixels. Resizing a grey mask can round its channels differently.

ImageSize = tuple[int, int]  # width, height


class ImageMaskPair(NamedTuple):
    """An image and its mask, if it has one. `task` is the name of their directory."""

    task: str
    image: reading.File
    mask: reading.File | None


class _Candidate(NamedTuple):
    """One of the files that share a stem. The image sorts before the mask."""

    is_named_as_mask: bool
    is_png: bool
    file: reading.File


def match_images_to_masks(files: list[reading.File]) -> list[ImageMaskPair]:
    """Pair each image with its mask: `N.png` beside `N.jpg`, `N_mask.png`, or `label/N.png` beside `image/N.jpg`.

    Raises:
        UsageError: If a mask has no image, or the files with one stem are not an image and its mask.
    """
    candidates_by_key = defaultdict[tuple[object, str, str], list[_Candidate]](list)
    for file in files:
        if not reading.is_image_name(file.name):
            continue
        path = PurePosixPath(file.name)
        parent_name = path.parent.name.lower()
        stem = path.stem.lower()
        is_in_subdirectory = parent_name in _IMAGE_DIRECTORY_NAMES | _MASK_DIRECTORY_NAMES
        task_directory = path.parent.parent if is_in_subdirectory else path.parent
        is_named_as_mask = parent_name in _MASK_DIRECTORY_NAMES or stem.endswith("_mask")
        key = file.root, str(task_directory), stem.removesuffix("_mask")
        candidates_by_key[key].append(_Candidate(is_named_as_mask, path.suffix.lower() == ".png", file))

    task_names = reading.derive_task_names(directory for _, directory, _ in candidates_by_key)
    pairs = []
    for task_name, candidates in zip(task_names, candidates_by_key.values(), strict=True):
        image, *masks = sorted(candidates)
        if image.is_named_as_mask:
            raise ts.UsageError(f"The mask {image.file} has no image of the same name. Add that, or remove the mask.")
        if len(masks) > 1 or (masks and not (masks[0].is_named_as_mask or masks[0].is_png)):
            raise ts.UsageError(
                f"{image.file} and {masks[-1].file} have the same stem, which only an image and its PNG mask may. "
                "Rename one."
            )
        pairs.append(ImageMaskPair(task_name, image.file, masks[0].file if masks else None))
    return pairs


def _read_mask_values(file: reading.File) -> np.ndarray:
    """Return a number for each pixel: its alpha if that varies, its index among a few colours, or its intensity."""
    raster = reading.decode_raster(file)
    channel_count = raster.values.shape[2]
    if channel_count not in (1, 3):
        raise ts.UsageError(f"The mask {file} has {channel_count} bands or pages. Save it as one grey or RGB image.")
    if raster.alpha is not None and np.ptp(raster.alpha):
        return (255 * raster.alpha).round().astype(np.uint8)
    colours = raster.values
    if (colours == colours[..., :1]).all():
        return colours[..., 0]
    channel_spread = np.ptp(colours, axis=2)
    coloured_fraction = np.count_nonzero(channel_spread) / np.count_nonzero(colours.any(2))
    if channel_spread.max() == 1 and coloured_fraction <= _MAX_ROUNDED_FRACTION:
        return colours.max(2)
    colour_codes = colours @ np.array([1, 2**16, 2**32])
    distinct_codes = np.unique(colour_codes)
    if len(distinct_codes) > _MAX_LABEL_COLOUR_COUNT:
        return colours.max(2)
    return np.searchsorted(np.union1d(distinct_codes, [0]), colour_codes)


def _binarize_mask(values: np.ndarray, file: reading.File) -> np.ndarray:
    """Return True where a value exceeds half of the maximum. Refuse a mask that is not one object on a background."""
    max_value = values.max()
    has_only_small_values = max_value < _LABEL_VALUE_LIMIT
    if max_value == 0:
        raise ts.UsageError(f"The mask {file} is all black. Mark the object, or remove it and its image.")
    if values.min() > max_value / 2 or (values.min() and has_only_small_values):
        raise ts.UsageError(f"The mask {file} has no black. Make it black outside the object.")
    levels = np.unique(values[values > 0])
    has_label_levels = len(levels) <= _MAX_LABEL_LEVEL_COUNT and levels[0] < _LABEL_VALUE_LIMIT
    if len(levels) > 1 and (has_only_small_values or has_label_levels):
        raise ts.UsageError(f"The mask {file} labels several objects. Keep one, and set the others to 0.")
    return values > max_value / 2


def read_masks(pairs: list[ImageMaskPair], image_sizes: list[ImageSize], side: int) -> Tensor:
    """Read the masks of `pairs`, and resize them to a boolean tensor of shape `item side side`.

    Raises:
        UsageError: If a mask is missing, differs in size from its image, or is not one object on a black background.
    """
    masks = []
    for pair, (width, height) in zip(pairs, image_sizes, strict=True):
        if pair.mask is None:
            raise ts.UsageError(
                f"{pair.image} has no mask. Add a PNG of the same name, which is black outside the object."
            )
        values = _read_mask_values(pair.mask)
        if values.shape != (height, width):
            raise ts.UsageError(
                f"The mask {pair.mask} is {values.shape[1]} x {values.shape[0]}, but {pair.image} is "
                f"{width} x {height}. Give them the same size."
            )
        mask_image = Image.fromarray(np.float32(_binarize_mask(values, pair.mask)))
        coverage = np.asarray(mask_image.resize((side, side), Image.Resampling.BOX))
        masks.append(coverage >= coverage.max() / 2)  # A thin object fills no pixel of a smaller image entirely.
    return torch.from_numpy(np.stack(masks))


def _read_points(
    file: reading.File, pairs: list[ImageMaskPair], image_sizes: list[ImageSize], side: int
) -> dict[int, Tensor]:
    """Read a table of annotated points, and return a boolean mask for each image, keyed by its index in `pairs`.

    A mask has shape `2 side side`: the foreground points, and then the background points.
    """
    table = reading.Table(file, ("image", "x", "y"))
    directory = PurePosixPath(file.name).parent
    index_by_name = {pair.image.name.casefold(): index for index, pair in enumerate(pairs)}
    x = table.numbers("x")
    y = table.numbers("y")
    is_foreground, is_background = table.verdicts(table.resolve_column("object", "foreground", "label"))
    annotations: dict[int, Tensor] = {}
    for row, name in enumerate(table.parse_texts(table.resolve_column("image", "file"))):
        index = index_by_name.get(str(directory / name.replace("\\", "/")).casefold())
        if index is None:
            raise ts.UsageError(f"{table.place(row)}: there is no image {name!r} beside the table.")
        width, height = image_sizes[index]
        if not (0 <= x[row] < width and 0 <= y[row] < height):
            raise ts.UsageError(
                f"{table.place(row)}: the point ({x[row]:g}, {y[row]:g}) is outside {name}, which is {width} x "
                f"{height}. Count pixels from 0, at the top left."
            )
        if not (is_foreground[row] or is_background[row]):
            raise ts.UsageError(f"{table.place(row)}: say whether the point is on the object, with yes or no.")
        pixel_row = int((y[row] // 1 + 0.5) * side / height)
        pixel_column = int((x[row] // 1 + 0.5) * side / width)
        annotation = annotations.setdefault(index, torch.zeros(2, side, side, dtype=torch.bool))
        annotation[int(is_background[row]), pixel_row, pixel_column] = True
    return annotations


def _read_annotations(
    files: list[reading.File], pairs: list[ImageMaskPair], image_sizes: list[ImageSize], side: int
) -> Tensor:
    """Return each image's annotated foreground and background pixels, of shape `item 2 side side`.

    If an image has both a mask and annotated points, the mask is used.
    """
    annotations: dict[int, Tensor] = {}
    for file in files:
        path = PurePosixPath(file.name.lower())
        if path.stem == _POINT_TABLE_STEM and path.name.endswith(reading.TABLE_SUFFIXES):
            annotations |= _read_points(file, pairs, image_sizes, side)
    mask_indices = [index for index, pair in enumerate(pairs) if pair.mask or index not in annotations]
    if mask_indices:
        masks = read_masks(
            [pairs[index] for index in mask_indices], [image_sizes[index] for index in mask_indices], side
        )
        annotations |= zip(mask_indices, ts.Outline.from_mask(masks), strict=True)
    tasks_with_foreground = {pair.task for index, pair in enumerate(pairs) if annotations[index][0].any()}
    for pair in pairs:
        if pair.task not in tasks_with_foreground:
            raise ts.UsageError(
                f"No point is on the object, in {pair.image} or in its directory. Add one to the table of annotated "
                "points, as each task needs a foreground point or a mask."
            )
    return torch.stack([annotations[index] for index in range(len(pairs))])


def read_examples(source: Any, has_annotations: bool, reader: ts.ImageReader) -> ts.Given:
    """Read a support or queries. Each directory is a task. In a support, an image has a mask or annotated points.

    Args:
        source: A directory, a zip, a file or a list of paths.
        has_annotations: Whether to read the masks and points too.
        reader: Sets the image size, and also the value range and background colour if a run has fitted them.

    Returns:
        The images, with each one's original width and height in `details`.

    Raises:
        UsageError: An image, a mask or a point is missing or invalid.
    """
    files = reading.collect_files(source)
    pairs = match_images_to_masks(files)
    if not pairs:
        raise ts.UsageError(f"There are no images in {source}.")
    image_files = [pair.image for pair in pairs]
    x, image_sizes, is_plain = reader.fit(image_files).read(image_files)
    y = _read_annotations(files, pairs, image_sizes, reader.side) if has_annotations else None
    task_names = [pair.task for pair in pairs]
    return ts.Given(
        x,
        y,
        list(map(str, image_files)),
        task_names if any(task_names) else None,
        image_sizes,
        has_directory_tasks=True,
        image_files=() if is_plain else image_files,
    )
