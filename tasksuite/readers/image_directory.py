"""Derives classes and splits from the directory structure of a directory or zip of images."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from tasksuite.core.errors import UsageError
from tasksuite.readers.image_files import ImageFile, is_image_name, list_files
from tasksuite.readers.name_matching import unify_spellings

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
Classes = dict[str, list[ImageFile]]


class Layout(NamedTuple):
    """The classes and splits that a directory structure defines."""

    classes: Classes
    splits: dict[str, str]  # The split of each class, if directories assign them.
    warnings: list[str]


def index_image_directory(root: Path, class_depth: int | None = None) -> Layout:
    """Index the images under `root` by class, without decoding any.

    Args:
        root: A directory or zip.
        class_depth: The number of directory levels that name a class, below any split directory or single enclosing
            directory. `None` means 1, with a warning if a class spans several directories.

    Returns:
        The files of each class, the splits that directories assign, and warnings.

    Raises:
        UsageError: No image is in a class directory, or two splits share a class.
    """
    all_files = list_files(root)
    images = [file for file in all_files if is_image_name(file.name)]
    split_files, base_depth = _find_split_directories(images)
    level_count = _resolve_class_depth(root, split_files, base_depth, class_depth)
    directories = [
        (split, name, files)
        for split, split_images in split_files
        for name, files in _group_by_directory(split_images, base_depth, level_count).items()
    ]
    if not directories:
        raise UsageError(f"{root} has no class directories with images. Arrange them as CLASS/NAME.png, or .jpg.")
    names, warnings = _resolve_class_names([(split, name) for split, name, _ in directories])
    classes = defaultdict[str, list[ImageFile]](list)
    split_classes = defaultdict[str, set[str]](set)
    for name, (split, _, files) in zip(names, directories, strict=True):
        classes[name] += files
        split_classes[split].add(name)
    warnings += _describe_skipped_files(all_files, classes, base_depth)
    if class_depth is None:
        warnings += _describe_nesting([files for _, _, files in directories], base_depth)

    if split_classes.keys() <= {"train"}:
        return Layout(dict(classes), {}, warnings)
    complete_splits = [split for split, members in split_classes.items() if members == classes.keys()]
    if "train" in complete_splits and len(complete_splits) > 1:
        warnings.append("The splits' directories hold the same classes, so their images are pooled and split by class.")
        return Layout(dict(classes), {}, warnings)
    for first_split, second_split in combinations(sorted(split_classes), 2):
        shared_classes = split_classes[first_split] & split_classes[second_split]
        if shared_classes:
            raise UsageError(
                f"In {root}, {first_split} and {second_split} share {len(shared_classes)} classes, such as "
                f"{min(shared_classes)!r}, but splits must be disjoint. Keep each class in one, or give the path of "
                "just one of them."
            )
    splits = {name: split for split, members in split_classes.items() for name in members}
    return Layout(dict(classes), splits, warnings)


def _resolve_class_names(directories: list[tuple[str, str]]) -> tuple[list[str], list[str]]:
    """Return the class of each directory, given as its split and name, and warnings.

    Spellings of one name are one class, as in `train/Cat` and `test/cat`. Siblings that differ only in letter case,
    such as the genotypes `AA`, `Aa` and `aa`, were created deliberately, so they remain distinct in every split.
    """
    sibling_counts = Counter((split, name.casefold()) for split, name in set(directories))
    case_sensitive_keys = {key for (_, key), count in sibling_counts.items() if count > 1}
    other_names = [name for _, name in directories if name.casefold() not in case_sensitive_keys]
    unified_names, warnings = unify_spellings(other_names)
    class_by_name = dict(zip(other_names, unified_names, strict=True))
    return [class_by_name.get(name, name) for _, name in directories], warnings


def _find_split_directories(images: list[ImageFile]) -> tuple[list[tuple[str, list[ImageFile]]], int]:
    """Return the images of each split (all under `train` if there are none), and the depth where classes start."""
    depth = 0
    while True:
        directories = _group_by_directory(images, depth)
        nested_counts = {
            name: sum(file.name.count("/") > depth + 1 for file in files) for name, files in directories.items()
        }
        # A class may be named `train` too, so a split directory needs subdirectories, and either no sibling or
        # another split beside it.
        split_directories = [name for name in directories if name.lower() in SPLIT_NAMES]
        has_subdirectories = any(nested_counts[name] for name in split_directories)
        if has_subdirectories and len(split_directories) >= min(2, len(directories)):
            return [(SPLIT_NAMES[name.lower()], directories[name]) for name in split_directories], depth + 1
        image_count = sum(map(len, directories.values()))
        is_enclosing_directory = len(directories) == 1 and 2 * sum(nested_counts.values()) > image_count
        if not is_enclosing_directory:
            return [("train", images)], depth
        (images,) = directories.values()
        depth += 1


def _resolve_class_depth(
    root: Path, split_files: list[tuple[str, list[ImageFile]]], base_depth: int, class_depth: int | None
) -> int:
    """Return the number of levels below `base_depth` that name a class."""
    max_depth = max((file.name.count("/") for _, files in split_files for file in files), default=0)
    if class_depth is None or max_depth == 0:
        return 1
    if class_depth > max_depth:
        raise UsageError(
            f"family.class_depth={class_depth} exceeds the directory depth of every image in {root}. "
            f"Set family.class_depth={max_depth - base_depth}."
        )
    # A single group is indistinguishable from an enclosing directory, so `class_depth` may have counted it.
    return min(class_depth, max_depth - base_depth)


def _group_by_directory(files: Iterable[ImageFile], depth: int, level_count: int = 1) -> Classes:
    """Group files by `level_count` path components from `depth` on, and omit files that are not that deep."""
    groups = defaultdict(list)
    for file in files:
        directories = file.name.split("/")[depth:-1]
        if len(directories) >= level_count:
            name = normalize("NFC", "/".join(directories[:level_count]))  # macOS decomposes accented letters.
            groups[name].append(file)
    return dict(groups)


def _describe_skipped_files(all_files: list[ImageFile], classes: Classes, base_depth: int) -> list[str]:
    used_names = {file.name for files in classes.values() for file in files}
    skipped_names = [file.name for file in all_files if file.name not in used_names]
    non_images = [name for name in skipped_names if not is_image_name(name) and name.count("/") > base_depth]
    images = [name for name in skipped_names if is_image_name(name)]
    categories = {"files that are not images": non_images, "images that are in no class directory": images}
    return [f"Skipped {len(names):,} {kind}, such as {names[0]}." for kind, names in categories.items() if names]


def _describe_nesting(class_files: list[list[ImageFile]], base_depth: int) -> list[str]:
    """Return a warning if a class spans several directories, which may be sessions or may be the real classes."""
    class_directories = [{file.name.rpartition("/")[0] for file in files} for files in class_files]
    merged = [sorted(directories) for directories in class_directories if len(directories) > 1]
    if not merged:
        return []
    class_depth = max(2, min(directory.count("/") for directory in merged[0]) + 1 - base_depth)
    return [
        f"{len(merged):,} classes merge the images of several directories, such as {merged[0][0]} and {merged[0][1]}. "
        f"If those are separate classes, set family.class_depth={class_depth}. To confirm the merge, set it to 1."
    ]
