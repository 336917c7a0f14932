"""MNIST's test digits (LeCun et al. 1998), for evaluating learners that were trained on other handwriting."""

import gzip
import math
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from tasksuite import data, spaces
from tasksuite.core.errors import MAX_UNPACKED_BYTES, UsageError, create_unknown_name_error, validate_unpacked_size
from tasksuite.families.image_sets import LabelledImages, load_image_set
from tasksuite.protocol import Spec
from tasksuite.readers.image_files import compute_cache_key, compute_file_signature
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.pools import Pool

URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
CHECKSUMS = {  # of the gzipped files
    "t10k-images-idx3-ubyte": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
DIGITS = tuple("0123456789")
IMAGE_COUNT = 10_000
IMAGE_SIZE = 28
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Mnist(PoolFamily):
    """Ten handwritten digits, 28 x 28, white on black. For testing only.

    MNIST has no published class split, so all ten are test classes, with the images of the publisher's test file.
    """

    splits: ClassVar[tuple[str, ...]] = ("test",)

    has_light_strokes = True

    @property
    def spec(self) -> Spec:
        return Spec(spaces.images(1, IMAGE_SIZE), spaces.Choice())

    def pool(self, split: str) -> Pool:
        if split not in self.splits:
            raise create_unknown_name_error("split", split, self.splits)
        return _load_pool()


@cache
def _load_pool() -> Pool:
    image_path, label_path = map(_find_or_download, CHECKSUMS)

    def read_images() -> LabelledImages:
        images = _read_idx_file(image_path, (IMAGE_SIZE, IMAGE_SIZE))
        labels = _read_idx_file(label_path, ())
        if len(images) != len(labels) or labels.max(initial=0) >= len(DIGITS):
            raise UsageError(f"{label_path} does not hold a digit for each of the {len(images):,} images. Replace it.")
        return [(DIGITS[labels[index]], images[index].tobytes()) for index in labels.argsort(kind="stable")]

    cache_key = compute_cache_key((path, compute_file_signature(path)) for path in (image_path, label_path))
    image_set = load_image_set("MNIST", cache_key, (1, IMAGE_SIZE, IMAGE_SIZE), read_images)
    return image_set.create_pool(DIGITS, image_set.describe_partial_copy("MNIST", DIGITS, IMAGE_COUNT))


def _find_or_download(name: str) -> Path:
    directories = map(data.find_dataset_directory, ("mnist", "mnist/raw", "mnist/MNIST/raw", "MNIST/raw"))
    for directory in filter(None, directories):
        # Some archivers unpack to the name in the gzip header, which has `.idx`.
        for file_name in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            if (directory / file_name).is_file():
                return directory / file_name
    return data.fetch_file("mnist", f"{name}.gz", f"{URL}/{name}.gz", CHECKSUMS[name])


def _read_idx_file(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """Parse an IDX file of bytes: 0, 0, 8, the number of axes, their big-endian lengths, and the values."""
    axis_count = 1 + len(item_shape)
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP_MAGIC):
            with gzip.open(path) as file:
                content = file.read(MAX_UNPACKED_BYTES + 1)
            validate_unpacked_size(len(content))
        shape = tuple(np.frombuffer(content, ">u4", axis_count, 4).tolist())
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * axis_count)
        if content[:4] != bytes([0, 0, 8, axis_count]) or shape[1:] != item_shape or len(values) != math.prod(shape):
            raise ValueError("the file's IDX header does not match its contents or MNIST's shape")
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is damaged: {error}. Replace it.") from None
    return values.reshape(shape)
