"""CIFAR-FS and FC100: two class splits of CIFAR-100 (Krizhevsky 2009), which has 600 images of each class."""

from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from tasksuite import data
from tasksuite.families.cifar_batches import find_batch_files, read_batch_file
from tasksuite.families.image_sets import (
    ImageSet,
    LabelledImages,
    get_published_classes,
    load_image_set,
    load_published_splits,
)
from tasksuite.families.photo_family import PhotoFamily
from tasksuite.readers.image_conversion import decode_squares
from tasksuite.readers.image_files import ImageFile, compute_cache_key, compute_file_signature, list_image_files
from tasksuite.sampling.pools import Pool

URL = "https://www.cs.toronto.edu/~kriz"
ARCHIVE = "cifar-100-binary.tar.gz"
CHECKSUM = "md5:03b5dce01913d631647c71ecec9e9cb8"
TITLE = "CIFAR-100"
IMAGES_PER_CLASS = 600
IMAGE_SIZE = 32


@dataclass(frozen=True)
class _Cifar(PhotoFamily):
    side = IMAGE_SIZE

    @property
    def dataset_id(self) -> object:
        return TITLE


@dataclass(frozen=True)
class CifarFS(_Cifar):
    """CIFAR-100's photos, 32 x 32, in 64 / 16 / 20 classes (Bertinetto et al. 2019)."""

    def pool(self, split: str) -> Pool:
        return _load_pool("cifar-fs", split)


@dataclass(frozen=True)
class FC100(_Cifar):
    """CIFAR-100's photos, 32 x 32, split 60 / 20 / 20 by superclass (Oreshkin et al. 2018)."""

    def pool(self, split: str) -> Pool:
        return _load_pool("fc100", split)


@cache
def _load_pool(family_name: str, split: str) -> Pool:
    class_names = get_published_classes(family_name, split)
    image_set = _load_all_images()
    caveat = image_set.describe_partial_copy(TITLE, class_names, IMAGES_PER_CLASS * len(class_names))
    return image_set.create_pool(class_names, caveat)


@cache
def _load_all_images() -> ImageSet:
    """Load all splits together, because some images appear under two classes and must be deduplicated."""
    # The publisher's labels index the classes in alphabetical order.
    class_names = sorted(chain.from_iterable(load_published_splits("cifar-fs").values()))
    directory = data.find_dataset_directory("cifar100")
    batch_paths = find_batch_files(directory) if directory else []
    image_files = _list_class_images(directory, class_names) if directory and not batch_paths else []
    if not batch_paths and not image_files:
        batch_paths = [data.fetch_file("cifar100", ARCHIVE, f"{URL}/{ARCHIVE}", CHECKSUM)]

    def read_images() -> LabelledImages:
        # The set keeps a zip from counting twice beside its unpacked directory.
        named_images = set(
            zip(map(_parse_image_path, image_files), decode_squares(image_files, IMAGE_SIZE), strict=True)
        )
        images = [(class_name, pixels) for (class_name, _), pixels in named_images]
        for path in batch_paths:
            images += read_batch_file(path, class_names)
        return sorted(images)  # Sorting by pixels gives the same episodes for every file format.

    batch_signatures = [(path, compute_file_signature(path)) for path in batch_paths]
    cache_key = compute_cache_key([*image_files, *batch_signatures])
    return load_image_set(TITLE, cache_key, (3, IMAGE_SIZE, IMAGE_SIZE), read_images)


def _parse_image_path(file: ImageFile) -> tuple[str, str]:
    """Return the class name and the file name of `.../CLASS/NAME.png`."""
    directory, _, file_name = file.name.rpartition("/")
    return directory.rpartition("/")[2], file_name


def _list_class_images(directory: Path, class_names: list[str]) -> list[ImageFile]:
    """Return every `CLASS/NAME.png` in `directory` and in its zips."""
    roots = [directory, *sorted(directory.glob("[!.]*.zip"))]
    return [file for root in roots for file in list_image_files(root) if _parse_image_path(file)[0] in class_names]
