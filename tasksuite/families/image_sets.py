"""A disk cache of the decoded images of a published data set, and the published class splits."""

import json
import logging
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from importlib import resources
from itertools import accumulate, chain
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from tasksuite import data
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.readers.image_conversion import decode_squares
from tasksuite.readers.image_files import ImageFile, compute_cache_key
from tasksuite.sampling.pools import Pool

logger = logging.getLogger(__name__)

LabelledImages = Iterable[tuple[str, bytes]]  # The class name and the pixels of each image, grouped by class.


class ImageSet(NamedTuple):
    """Images without duplicates, so that none can be in both the support and the queries, or in two splits."""

    items: Tensor  # item channel height width; uint8, memory-mapped from the cache
    class_sizes: dict[str, int]  # in the order of `items`
    sizes_with_duplicates: dict[str, int]

    def create_pool(self, class_names: Sequence[str], caveat: str = "") -> Pool:
        """Return a pool of those of `class_names` that have images. It is a view if the classes are contiguous.

        Args:
            class_names: The classes of a split.
            caveat: A sentence that every result on the pool must carry.

        Raises:
            UsageError: If none of the classes has an image.
        """
        requested_names = set(class_names)
        names = [name for name in self.class_sizes if name in requested_names]
        if not names:
            raise UsageError(
                f"There are no images of any class of this split, such as {class_names[0]!r}. Add them to your copy of "
                "the data set."
            )
        ends = dict(zip(self.class_sizes, accumulate(self.class_sizes.values()), strict=True))
        sizes = [self.class_sizes[name] for name in names]
        items = self.items[ends[names[0]] - sizes[0] : ends[names[-1]]]
        if len(items) != sum(sizes):
            items = torch.cat([self.items[ends[name] - self.class_sizes[name] : ends[name]] for name in names])
        return Pool(items, torch.tensor(sizes), names, caveat=caveat)

    def describe_partial_copy(self, title: str, class_names: Sequence[str], expected_image_count: int) -> str:
        """Return a caveat if classes or images of a published split are missing, and otherwise "".

        Args:
            title: The name of the data set.
            class_names: The published classes of the split.
            expected_image_count: The published number of images in the split, including duplicates.
        """
        sizes = [self.sizes_with_duplicates[name] for name in class_names if name in self.sizes_with_duplicates]
        if len(sizes) < len(class_names):
            extent = f"{len(sizes):,} of the split's {len(class_names)} classes"
        elif sum(sizes) < expected_image_count:
            extent = f"{sum(sizes):,} of the split's {expected_image_count:,} images"
        else:
            return ""
        return f"Partial copy of {title}: {extent}, so scores are not comparable with published ones."


def load_image_set(
    title: str, cache_key: str, shape: tuple[int, int, int], read_images: Callable[[], LabelledImages]
) -> ImageSet:
    """Load decoded images from the disk cache, and stream them into it first if they are absent.

    Args:
        title: The name of the data set, for the log.
        cache_key: A hash of the source files.
        shape: The channels, height and width of an image.
        read_images: Decodes the images. It is called once for each key. Of identical images, the first is retained.
    """

    def write_cache(file: BinaryIO) -> str:
        logger.info("Decoding %s into the cache.", title)
        digests = set[bytes]()
        class_sizes = Counter[str]()
        sizes_with_duplicates = Counter[str]()
        for class_name, pixels in read_images():
            sizes_with_duplicates[class_name] += 1
            digest = sha256(pixels).digest()
            if digest not in digests:
                digests.add(digest)
                class_sizes[class_name] += 1
                file.write(pixels)
        return json.dumps([class_sizes, sizes_with_duplicates])

    pixels, sizes_json = data.load_cached_bytes(f"images-{'x'.join(map(str, shape))}-{cache_key}", write_cache)
    return ImageSet(pixels.view(-1, *shape), *json.loads(sizes_json))


def load_image_set_from_files(title: str, files_by_class: Mapping[str, Sequence[ImageFile]], side: int) -> ImageSet:
    """Call `load_image_set` on image files, which are decoded to RGB squares of `side` pixels."""
    labels = [class_name for class_name, class_files in files_by_class.items() for _ in class_files]
    files = list(chain.from_iterable(files_by_class.values()))
    cache_key = compute_cache_key(zip(labels, files, strict=True))
    return load_image_set(
        title, cache_key, (3, side, side), lambda: zip(labels, decode_squares(files, side), strict=True)
    )


@cache
def load_published_splits(family_name: str) -> dict[str, list[str]]:
    """Return the class names of each split, from `splits/<family_name>.toml`."""
    path = resources.files("tasksuite").joinpath(f"families/splits/{family_name}.toml")
    return tomllib.loads(path.read_text(encoding="utf-8"))


def get_published_classes(family_name: str, split: str) -> list[str]:
    """Return the class names of one published split, or raise a UsageError if there is no such split."""
    splits = load_published_splits(family_name)
    if split not in splits:
        raise create_unknown_name_error("split", split, splits)
    return splits[split]
