"""Reads image files at one size and scale, for a family that has its own file layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_fitting import fit_file_preprocessor
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.readers.image_conversion import BACKGROUNDS, ValueRange, resize_image
from tasksuite.readers.image_files import ImageFile, map_images, map_opened_images
from tasksuite.readers.image_statistics import measure_file
from tasksuite.sampling.pools import to_float


class ImageBatch(NamedTuple):
    """The images that an `ImageReader` has read."""

    x: Tensor  # item 3 side side; uint8, or float32 if the reader has a `value_range`
    sizes: list[tuple[int, int]]  # The width and height of each file.
    is_plain: bool  # Whether all are opaque and 8-bit, so that `value_range` and `background` had no effect.


@dataclass(frozen=True)
class ImageReader:
    """Resizes images of any bit depth to RGB squares, without cropping, with one value range and one background."""

    side: int
    value_range: ValueRange | None = None  # The values that become 0 and 1, in images of more than 8 bits.
    background: int | None = None  # The grey level behind transparent pixels.

    def __post_init__(self) -> None:
        if self.value_range is not None and not self.value_range[0] < self.value_range[1]:
            raise UsageError(f"value_range={self.value_range} must be LOW,HIGH with LOW below HIGH.")
        if self.background not in (None, *BACKGROUNDS):
            raise UsageError(f"background={self.background} must be one of {sorted(BACKGROUNDS)}.")

    @property
    def preprocessor(self) -> ImagePreprocessor:
        """The same settings, as a predictor stores them."""
        return ImagePreprocessor(
            shape=(3, self.side, self.side),
            integer_range=self.value_range,
            float_range=self.value_range,
            background=self.background,
        )

    def fit(self, files: Sequence[ImageFile]) -> Self:
        """Return a reader whose unset `value_range` and `background` are those that `files` need, if any."""
        fitted = fit_file_preprocessor(_create_examples(files), np.arange(len(files)), self.side, "squeeze")
        value_range = self.value_range or fitted.integer_range or fitted.float_range
        background = fitted.background if self.background is None else self.background
        return replace(self, value_range=value_range, background=background)

    def read(self, files: Sequence[ImageFile]) -> ImageBatch:
        """Decode `files`, turned upright.

        Raises:
            UsageError: An image is damaged, has extra bands or pages, or has values on an unknown scale.
        """
        all_statistics = [statistics for statistics in map_images(measure_file, files) if statistics is not None]
        if len(all_statistics) < len(files) or not all(statistics.is_plain for statistics in all_statistics):
            x = self.preprocessor.create_items(_create_examples(files)).read(list(range(len(files))))
            return ImageBatch(x, [(statistics.width, statistics.height) for statistics in all_statistics], False)
        pixels, sizes = zip(*map_opened_images(files, self._squeeze_plain_image), strict=True)
        x = torch.from_numpy(np.stack(pixels))
        return ImageBatch(x if self.value_range is None else to_float(x), list(sizes), True)

    def _squeeze_plain_image(self, image: Image.Image) -> tuple[np.ndarray, tuple[int, int]]:
        """Resize an 8-bit image to a square without cropping. Return its channels-first pixels and original size."""
        image = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(resize_image(image, (self.side, self.side), "squeeze")).transpose(2, 0, 1), image.size


def _create_examples(files: Sequence[ImageFile]) -> Examples:
    return Examples("the images", "files", files, lambda row: str(files[row]))
