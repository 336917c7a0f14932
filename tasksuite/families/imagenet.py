"""miniImageNet and tieredImageNet, from the user's copy of the images. ImageNet's terms forbid a download."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType

from tasksuite import data
from tasksuite.core.errors import UsageError
from tasksuite.families.image_sets import get_published_classes, load_image_set_from_files
from tasksuite.families.photo_family import PhotoFamily
from tasksuite.options import PositiveFraction
from tasksuite.readers.image_files import ImageFile, list_image_files
from tasksuite.sampling.pools import Pool

IMAGE_SIZE = 84
MINI_IMAGES_PER_CLASS = 600
TIERED_IMAGE_COUNTS = {"train": 448_695, "val": 124_261, "test": 206_209}
# Ravi and Larochelle's file names: the WordNet ID, then the image's 1-based index within its class.
_RAVI_FILE_NAME = re.compile(r"n\d{8}(\d{8})\.\w+")
_WORDNET_ID_LENGTH = 9
_ILSVRC_LAYOUT = "ILSVRC-2012's training images, with a directory for each WordNet id such as n01532829/,"
FilesByClass = dict[str, list[ImageFile]]


@dataclass(frozen=True)
class _ImageNet(PhotoFamily):
    side = IMAGE_SIZE

    @property
    def dataset_id(self) -> object:
        return "ImageNet"


@dataclass(frozen=True)
class MiniImageNet(_ImageNet):
    """ImageNet photos, 84 x 84, in 64 / 16 / 20 classes (Ravi and Larochelle 2017). Needs your copy.

    The authors' CSV files select 600 images of each class. Without those files, the first 600 by number are used, and
    every result carries a caveat.
    """

    def pool(self, split: str) -> Pool:
        return _load_mini_pool(split)


@dataclass(frozen=True)
class MiniImageNetSemi(MiniImageNet):
    """miniImageNet with 40% of each training class labelled, and unlabelled images (Ren et al. 2018)."""

    labelled: PositiveFraction = field(default=0.4, kw_only=True)

    wrapper_defaults = MappingProxyType({"unlabelled": 5, "distractors": 0})


@dataclass(frozen=True)
class TieredImageNet(_ImageNet):
    """ImageNet photos, 84 x 84, split 351 / 97 / 160 by category (Ren et al. 2018). Needs your copy."""

    def pool(self, split: str) -> Pool:
        return _load_tiered_pool(split)


@cache
def _load_tiered_pool(split: str) -> Pool:
    class_names = get_published_classes("tiered-imagenet", split)
    files_by_class = _list_ilsvrc_images(class_names)
    if not files_by_class:
        raise UsageError(
            f"Found no images of tieredImageNet's {split} split, and it is never downloaded. "
            f"Put or link {_ILSVRC_LAYOUT} in {data.describe_dataset_directory('imagenet')}."
        )
    image_set = load_image_set_from_files(f"tieredImageNet's {split} split", files_by_class, IMAGE_SIZE)
    caveat = image_set.describe_partial_copy("tieredImageNet", class_names, TIERED_IMAGE_COUNTS[split])
    return image_set.create_pool(class_names, caveat)


@cache
def _load_mini_pool(split: str) -> Pool:
    class_names = get_published_classes("mini-imagenet", split)
    files_by_class, selection_caveat = _select_mini_images(split, class_names)
    if not any(files_by_class.values()):
        raise UsageError(
            f"Found no images of miniImageNet's {split} split, and it is never downloaded. Put Ravi and Larochelle's "
            f"images/, train.csv, val.csv and test.csv in {data.describe_dataset_directory('miniimagenet')}, or put or "
            f"link {_ILSVRC_LAYOUT} in $TASKSUITE_DATA/imagenet/."
        )
    image_set = load_image_set_from_files(f"miniImageNet's {split} split", files_by_class, IMAGE_SIZE)
    caveat = image_set.describe_partial_copy("miniImageNet", class_names, MINI_IMAGES_PER_CLASS * len(class_names))
    return image_set.create_pool(class_names, caveat or selection_caveat)


def _select_mini_images(split: str, class_names: list[str]) -> tuple[FilesByClass, str]:
    """Return the files of each class, and a caveat if they may differ from the published selection."""
    directory = data.find_dataset_directory("miniimagenet")
    listed_names = None
    if directory and (directory / f"{split}.csv").is_file():
        listed_names = _read_split_csv(directory / f"{split}.csv", class_names)
    ravi_files = _list_ravi_images(class_names, listed_names)
    if ravi_files:
        return ravi_files, ""
    ilsvrc_files = {name: _drop_stray_images(name, files) for name, files in _list_ilsvrc_images(class_names).items()}
    if listed_names is not None:
        return {
            name: _select_listed_files(files, listed_names.get(name, [])) for name, files in ilsvrc_files.items()
        }, ""
    caveat = (
        f"Without {split}.csv, miniImageNet takes the first {MINI_IMAGES_PER_CLASS} images of each class and not the "
        "published ones, so scores are not strictly comparable."
    )
    return {name: files[:MINI_IMAGES_PER_CLASS] for name, files in ilsvrc_files.items()}, caveat


def _read_split_csv(path: Path, class_names: list[str]) -> dict[str, list[str]]:
    """Return the file names listed for each class. A name begins with its class, so the columns do not matter."""
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}). This file lists a split of miniImageNet.") from None
    names_by_class = defaultdict(set)
    for match in re.finditer(r"(n\d{8})\w+\.\w+", text):
        names_by_class[match[1]].add(match[0])
    if not names_by_class:
        raise UsageError(f"{path} is not a table of `filename,label`: it names no ImageNet file. Replace it.")
    unexpected_classes = names_by_class.keys() - set(class_names)
    if unexpected_classes:
        raise UsageError(
            f"{path} lists {min(unexpected_classes)!r}, which is not in Ravi and Larochelle's split. Use their file."
        )
    return {class_name: sorted(file_names) for class_name, file_names in names_by_class.items()}


def _list_ravi_images(class_names: list[str], listed_names: dict[str, list[str]] | None) -> FilesByClass:
    """Return the files of each class in `miniimagenet/images/`, which is Ravi and Larochelle's layout.

    If `listed_names` is None, the WordNet ID that starts a file's name gives its class.
    """
    directory = data.find_dataset_directory("miniimagenet/images")
    if directory is None:
        return {}
    files_by_name = {file.name.rpartition("/")[2]: file for file in list_image_files(directory)}
    if listed_names is None:
        listed_names = defaultdict(list)
        for file_name in sorted(filter(_RAVI_FILE_NAME.fullmatch, files_by_name)):
            listed_names[file_name[:_WORDNET_ID_LENGTH]].append(file_name)
    files_by_class = {}
    for class_name in class_names:
        files = [files_by_name[name] for name in listed_names.get(class_name, []) if name in files_by_name]
        if files:
            files_by_class[class_name] = files
    return files_by_class


def _list_ilsvrc_images(class_names: list[str]) -> FilesByClass:
    """Return the files of each class that is present, in numerical order. No other class's directory is listed."""
    for relative_path in ("imagenet", "imagenet/train", "imagenet/ILSVRC/Data/CLS-LOC/train"):
        root = data.find_dataset_directory(relative_path)
        if root is None:
            continue
        files_by_class = {name: list_image_files(root / name) for name in class_names if (root / name).is_dir()}
        if any(files_by_class.values()):
            # The numbers have no leading zeros, so a stable sort by length orders them.
            return {name: sorted(files, key=lambda file: len(file.name)) for name, files in files_by_class.items()}
    return {}


def _drop_stray_images(class_name: str, files: list[ImageFile]) -> list[ImageFile]:
    """Return those of `files` that are named as in ILSVRC (`CLASS_NUMBER.EXT`), or all if none is.

    Ravi and Larochelle identify an image by its index within its class, which an extra file would shift.
    """
    return [file for file in files if re.fullmatch(rf"{class_name}_\d+\.\w+", file.name)] or files


def _select_listed_files(files: list[ImageFile], listed_names: list[str]) -> list[ImageFile]:
    """Return those of one class's ILSVRC `files` that are in `listed_names`.

    A listed name is either ILSVRC's file name, or Ravi and Larochelle's, which holds a 1-based index into `files`.
    """
    files_by_name = {file.name: file for file in files}
    for name in listed_names:
        match = _RAVI_FILE_NAME.fullmatch(name)
        if match and 1 <= int(match[1]) <= len(files):
            files_by_name.setdefault(name, files[int(match[1]) - 1])
    return [files_by_name[name] for name in listed_names if name in files_by_name]
