"""Aircraft, textures and flowers, with the class splits of Meta-Dataset (Triantafillou et al. 2020)."""

import logging
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from http.client import HTTPException
from pathlib import Path
from shutil import rmtree
from tarfile import TarError
from typing import NamedTuple

from filelock import FileLock

from tasksuite import data
from tasksuite.core.errors import UsageError
from tasksuite.families.image_sets import (
    ImageSet,
    get_published_classes,
    load_image_set_from_files,
    load_published_splits,
)
from tasksuite.families.photo_family import PhotoFamily
from tasksuite.readers.image_files import ImageFile, compute_file_signature
from tasksuite.sampling.pools import Pool

logger = logging.getLogger(__name__)

IMAGE_SIZE = 84
_READ_ERRORS = (EOFError, HTTPException, LookupError, OSError, RuntimeError, TarError, ValueError)
_PARTS = ("train", "val", "test")  # The publishers' parts share their classes, so they are pooled.
ImageList = Iterator[tuple[str, Path]]  # The class name and path of each image.


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _list_aircraft(root: Path) -> ImageList:
    for part in _PARTS:
        for line in _read_lines(root / f"data/images_variant_{part}.txt"):
            image_id, variant = line.split(maxsplit=1)
            yield variant, root / f"data/images/{image_id}.jpg"


def _list_textures(root: Path) -> ImageList:
    for part in _PARTS:
        for line in _read_lines(root / f"labels/{part}1.txt"):
            yield line.partition("/")[0], root / "images" / line


def _list_flowers(root: Path) -> ImageList:
    """Yield the class name and the image path of each image of Oxford Flowers under `root`."""
    from scipy.io.matlab import MatReadError, loadmat

    with (root / "imagelabels.mat").open("rb") as file:
        try:
            labels = loadmat(file)["labels"].ravel().tolist()
        except (MatReadError, TypeError, zlib.error) as error:
            raise ValueError(f"cannot read the class labels from imagelabels.mat: {error}") from None
    for number, label in enumerate(labels, 1):
        yield f"{label:03}", root / f"jpg/image_{number:05}.jpg"


class DatasetSource(NamedTuple):
    """How to download, locate and list one data set."""

    title: str
    downloader: str  # A class in `torchvision.datasets`.
    directory_name: str  # Of the directory that the downloader creates.
    image_directory: str  # Within the publisher's top directory, which it identifies.
    list_images: Callable[[Path], ImageList]
    images_per_class: int | None  # None if the classes differ in size.


SOURCES = {
    "aircraft": DatasetSource(
        "FGVC-Aircraft", "FGVCAircraft", "fgvc-aircraft-2013b", "data/images", _list_aircraft, 100
    ),
    "textures": DatasetSource("Describable Textures", "DTD", "dtd", "images", _list_textures, 120),
    "flowers": DatasetSource("Oxford Flowers", "Flowers102", "flowers-102", "jpg", _list_flowers, None),
}


@dataclass(frozen=True)
class _MetaDatasetFamily(PhotoFamily):
    side = IMAGE_SIZE


@dataclass(frozen=True)
class Aircraft(_MetaDatasetFamily):
    """Aircraft cropped to their bounding boxes, 84 x 84, in 70 / 15 / 15 variants (Maji et al. 2013)."""

    def pool(self, split: str) -> Pool:
        return _load_pool("aircraft", split)


@dataclass(frozen=True)
class Textures(_MetaDatasetFamily):
    """Describable Textures, 84 x 84, in 33 / 7 / 7 classes (Cimpoi et al. 2014)."""

    def pool(self, split: str) -> Pool:
        return _load_pool("textures", split)


@dataclass(frozen=True)
class Flowers(_MetaDatasetFamily):
    """Oxford Flowers, 84 x 84, in 71 / 15 / 16 classes (Nilsback and Zisserman 2008)."""

    def pool(self, split: str) -> Pool:
        return _load_pool("flowers", split)


@cache
def _load_pool(family_name: str, split: str) -> Pool:
    source = SOURCES[family_name]
    class_names = get_published_classes(family_name, split)
    image_set, listed_sizes = _load_all_images(family_name)
    expected_image_count = sum(source.images_per_class or listed_sizes.get(name, 0) for name in class_names)
    caveat = image_set.describe_partial_copy(source.title, class_names, expected_image_count)
    return image_set.create_pool(class_names, caveat)


@cache
def _load_all_images(family_name: str) -> tuple[ImageSet, dict[str, int]]:
    """Return the images of all splits, and the number of images that the publisher lists for each class."""
    source = SOURCES[family_name]
    root = _find_user_copy(family_name) or _download_dataset(family_name)
    listed_paths = defaultdict(set)
    try:
        for class_name, path in source.list_images(root):
            listed_paths[class_name].add(path)
    except _READ_ERRORS as error:
        raise UsageError(f"{root} is damaged or incomplete: {error}. Replace or remove it.") from None

    paths = sorted(path for class_paths in listed_paths.values() for path in class_paths if path.is_file())
    boxes = _read_bounding_boxes(root / "data/images_box.txt", paths) if family_name == "aircraft" else {}
    files = {
        path: ImageFile(root, path.relative_to(root).as_posix(), compute_file_signature(path), boxes.get(path))
        for path in paths
    }
    files_by_class = {
        class_name: [files[path] for path in sorted(listed_paths[class_name]) if path in files]
        for class_names in load_published_splits(family_name).values()
        for class_name in class_names
    }
    listed_sizes = {class_name: len(class_paths) for class_name, class_paths in listed_paths.items()}
    return load_image_set_from_files(source.title, files_by_class, IMAGE_SIZE), listed_sizes


def _find_top_directory(source: DatasetSource, parent: Path) -> Path:
    """Return the publisher's top directory. torchvision unpacks DTD's `dtd/` into another `dtd/`."""
    nested = parent / source.directory_name
    return nested if nested.is_dir() else parent


def _find_user_copy(family_name: str) -> Path | None:
    """Return the user's copy in `$TASKSUITE_DATA`, as the publisher's archive or torchvision unpacks it."""
    source = SOURCES[family_name]
    for name in (f"{family_name}/{source.directory_name}", source.directory_name):
        directory = data.find_dataset_directory(name)
        if directory is not None:
            return _find_top_directory(source, directory)
    # An archive with no top directory, such as that of Flowers, unpacks straight into the family's.
    return (
        data.find_dataset_directory(family_name)
        if data.find_dataset_directory(f"{family_name}/{source.image_directory}")
        else None
    )


def _download_dataset(family_name: str) -> Path:
    """Return the publisher's top directory in the cache, and download it if it is missing."""
    from torchvision import datasets

    source = SOURCES[family_name]
    root = data.get_cache_directory() / family_name
    with FileLock(root.with_suffix(".lock")):
        if not (root / source.directory_name).is_dir():
            # torchvision would take a half-unpacked directory for a complete one.
            staging_directory = root / "unfinished"
            logger.info("Downloading %s.", source.title)
            try:
                rmtree(staging_directory, ignore_errors=True)
                with redirect_stdout(sys.stderr):
                    getattr(datasets, source.downloader)(staging_directory, "train", download=True)
                (staging_directory / source.directory_name).rename(root / source.directory_name)
            except _READ_ERRORS as error:
                raise UsageError(
                    f"Could not download {source.title}: {error}. Try again, or unpack the publisher's files in "
                    f"{data.describe_dataset_directory(family_name)}."
                ) from None
            finally:
                rmtree(staging_directory, ignore_errors=True)
    return _find_top_directory(source, root / source.directory_name)


def _read_bounding_boxes(path: Path, image_paths: list[Path]) -> dict[Path, tuple[int, int, int, int]]:
    """Return the box of each image as Pillow's left, top, right and bottom."""
    boxes = {}
    try:
        fields_by_image_id = {fields[0]: fields[1:] for fields in map(str.split, _read_lines(path))}
        for image_path in image_paths:
            left, top, right, bottom = map(int, fields_by_image_id[image_path.stem])
            boxes[image_path] = left - 1, top - 1, right, bottom  # The file counts from 1 and includes both ends.
    except (KeyError, OSError, ValueError) as error:
        raise UsageError(f"{path} does not give a box for every image ({error!r}). Replace it.") from None
    return boxes
