"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015): 1,623 characters from 50 alphabets, 20 drawings each."""

import json
import logging
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, partial
from hashlib import file_digest
from io import BytesIO
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Literal
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from tasksuite import data, spaces
from tasksuite.core.errors import UsageError, validate_unpacked_size
from tasksuite.core.rng import Stream
from tasksuite.options import Count, Natural, PositiveFraction
from tasksuite.protocol import Spec
from tasksuite.samplers import Aligned, Even, Sampler
from tasksuite.sampling.handwriting_augmentation import deform_elastically, mirror_and_warp
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.pools import Pool

logger = logging.getLogger(__name__)

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
ARCHIVES = {  # name: (checksum, character count)
    "images_background.zip": ("md5:68d2efa1b9178cc56df9314c21c6e718", 964),
    "images_evaluation.zip": ("md5:6b91aef0f799c5bb55b94e3f2daec811", 659),
}
DRAWINGS_PER_CHARACTER = 20
DEFAULT_IMAGE_SIZE = 28
BINARIZATION_THRESHOLD = 0.25  # A stroke is less than a pixel wide, so 0.5 would fragment it.
_DRAWING_PATH = re.compile(r"(?:^|/)([^/]+/character\d+)/(\d+_\d+)\.png$")

Partition = Literal["vinyals", "lake", "alphabets"]
ImageSize = Annotated[int, Field(ge=8, le=105)]

VALIDATION_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
TEST_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}
VINYALS_EXTRA_TEST_CHARACTERS = {f"Gurmukhi/character{number}" for number in range(42, 46)}


@dataclass(frozen=True)
class Omniglot(PoolFamily):
    """Handwritten characters from 50 alphabets, 28 x 28, white on black.

    Lake's split has no published validation set, so it holds out the same five background alphabets as Vinyals's.
    """

    partition: Partition = "vinyals"
    """The class split. `vinyals` has 1,028 / 172 / 423 characters, and `lake` 792 / 172 / 659: it tests on the
    evaluation alphabets, and validates on five background ones. `alphabets` is `vinyals` with all of Gurmukhi in
    training, so that no alphabet is in two splits."""
    rotations: bool = True
    """Whether each 90-degree rotation of a character is a separate class, in every split."""
    within_alphabet: bool = False
    """Whether all classes of an episode come from one alphabet and one rotation."""
    same_hand: bool = False
    """Whether one writer drew each shot of all classes, and another each query, as in Lake's test. It requires
    `within_alphabet`."""
    classes: Literal["characters", "alphabets"] = "characters"
    """With `alphabets`, a class is an entire alphabet, and so has many modes. No alphabet is then in two splits."""
    side: ImageSize = DEFAULT_IMAGE_SIZE
    """The image size in pixels, up to the original 105."""

    has_light_strokes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.within_alphabet and self.classes == "alphabets":
            raise UsageError(
                "family.within_alphabet needs characters as classes; got family.classes=alphabets. Unset one of them."
            )
        if self.same_hand and not (self.within_alphabet and type(super().dealing()) is Even and self.labelled == 1):
            raise UsageError(
                "family.same_hand needs within_alphabet=True, because each alphabet had different writers, and the "
                "defaults of shot_ratio, query_ratio, sampler and labelled."
            )

    @property
    def spec(self) -> Spec:
        return Spec(spaces.images(1, self.side), spaces.Choice())

    def pool(self, split: str) -> Pool:
        if self.classes == "alphabets":
            return _merge_alphabets(self._load_complete_alphabets(split))
        is_grouped = self.within_alphabet or self.sampler == "meta-dataset"
        return _load_pool(split, self.partition, self.rotations, is_grouped, self.side)

    def _load_complete_alphabets(self, split: str) -> Pool:
        """Return the pool of characters in `split`, under a partition that keeps each alphabet in one split."""
        partition = "lake" if self.partition == "lake" else "alphabets"
        return _load_pool(split, partition, self.rotations, True, self.side)

    def get_atomic_class_names(self, split: str) -> set[str]:
        """Return the names of the characters in `split`, even if its classes are entire alphabets."""
        class_names = super().get_atomic_class_names(split)
        if self.classes == "characters":
            return class_names
        character_names = self._load_complete_alphabets(split).names
        return {name for name in character_names if _get_alphabet_class(name) in class_names}

    def dealing(self) -> Sampler:
        """Return the episode sampler. With `same_hand`, it takes the same writers' drawings from every class."""
        return Aligned(self.ways, self.shots, self.queries) if self.same_hand else super().dealing()

    @staticmethod
    def get_source_name(name: str) -> str:
        """Return a class name without its rotation."""
        return name.rpartition("/")[0]

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        return mirror_and_warp(x, stream)


@dataclass(frozen=True)
class OmniglotHard(Omniglot):
    """Lake's test: 20 characters of one unseen alphabet, with the support by one writer and the queries by another."""

    ways: Count = 20
    queries: Count = 1
    partition: Partition = "lake"
    rotations: bool = False
    within_alphabet: bool = True
    same_hand: bool = True
    side: ImageSize = 56

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        return mirror_and_warp(x, stream) if self.rotations else deform_elastically(x, stream)


@dataclass(frozen=True)
class OmniglotSemi(Omniglot):
    """Omniglot with two labelled drawings of each training character, and unlabelled ones (Ren et al. 2018).

    Departure: a character has the same two in all its rotations, where the authors' code draws two for each rotation.
    """

    queries: Count = 1
    labelled: PositiveFraction = field(default=0.1, kw_only=True)

    wrapper_defaults = MappingProxyType({"unlabelled": 5, "distractors": 0})


@dataclass(frozen=True)
class OmniglotActive(Omniglot):
    """Active learning: of five unlabelled drawings of each character, the learner selects those that get labels."""

    wrapper_defaults = MappingProxyType({"active": 5})


@dataclass(frozen=True)
class OmniglotGeneration(Omniglot):
    """Few-shot generation of binarized drawings of an unseen character (Reed et al. 2018).

    Departure: the paper splits the alphabets 45 / 5 and does not name them. These are split 33 / 5 / 12.
    """

    shots: Natural = 4
    queries: Count = 4
    partition: Partition = "alphabets"
    rotations: bool = False

    wrapper_defaults = MappingProxyType({"generate": True})

    def pool(self, split: str) -> Pool:
        return _binarize_pool(super().pool(split))

    def preprocess_images(self, x: Tensor) -> Tensor:
        """Binarize a user's images, as those of the pool are."""
        return _binarize_images(x)


def _binarize_images(x: Tensor) -> Tensor:
    return (x > BINARIZATION_THRESHOLD).float()


@cache
def _binarize_pool(pool: Pool) -> Pool:
    """Return a pool whose images are thresholded to 0 and 1 when they are read."""
    return replace(pool, transform=_binarize_images)


def _assign_split(character_name: str, partition: str, is_background: bool) -> str:
    """Return the split of `Alphabet/characterNN`. `is_background` says which of the two archives has it."""
    alphabet = character_name.partition("/")[0]
    if alphabet in VALIDATION_ALPHABETS:
        return "val"
    if partition == "lake":
        return "train" if is_background else "test"
    is_extra_test_character = partition == "vinyals" and character_name in VINYALS_EXTRA_TEST_CHARACTERS
    return "test" if alphabet in TEST_ALPHABETS or is_extra_test_character else "train"


@cache
def _load_pool(split: str, partition: str, has_rotations: bool, is_grouped: bool, side: int) -> Pool:
    """Return a pool of the classes `Alphabet/characterNN/rotNNN`, grouped by alphabet and rotation if `is_grouped`."""
    characters = {
        name: drawings
        for archive_name in ARCHIVES
        for name, drawings in _load_characters(archive_name, side).items()
        if _assign_split(name, partition, is_background="background" in archive_name) == split
    }
    quarter_turns = range(4 if has_rotations else 1)
    upright_items = torch.cat(list(characters.values())).unsqueeze(1)
    items = torch.cat([upright_items.rot90(turn, (-2, -1)) for turn in quarter_turns])
    class_names = [f"{name}/rot{90 * turn:03}" for turn in quarter_turns for name in characters]
    group_names = [f"{name.partition('/')[0]} {turn}" for turn in quarter_turns for name in characters]
    groups = torch.from_numpy(np.unique(group_names, return_inverse=True)[1]) if is_grouped else None
    return Pool(items, torch.full((len(class_names),), DRAWINGS_PER_CHARACTER), class_names, groups)


def _get_alphabet_class(class_name: str) -> str:
    """Map `Alphabet/characterNN/rotNNN` to `Alphabet/rotNNN`."""
    return re.sub(r"/character\d+", "", class_name)


@cache
def _merge_alphabets(pool: Pool) -> Pool:
    """Return a pool with one class per rotated alphabet. Its characters are contiguous, so no item is copied."""
    character_counts = Counter(map(_get_alphabet_class, pool.names))
    sizes = DRAWINGS_PER_CHARACTER * torch.tensor(list(character_counts.values()))
    return Pool(pool.items, sizes, list(character_counts))


def _load_characters(archive_name: str, side: int) -> dict[str, Tensor]:
    """Return the uint8 drawings of each character of one archive, of shape `drawing side side`."""
    checksum, character_count = ARCHIVES[archive_name]
    path = data.fetch_file("omniglot", archive_name, f"{URL}/{archive_name}", checksum)
    with path.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()[:16]
    cache_name = f"omniglot-{Path(archive_name).stem}-{side}-{digest}"
    tensors, names_json = data.load_cached_tensors(cache_name, partial(_decode_archive, path, character_count, side))
    return dict(zip(json.loads(names_json), tensors["drawings"].split(DRAWINGS_PER_CHARACTER), strict=True))


def _create_archive_error(path: Path, cause: object) -> UsageError:
    return UsageError(f"{path} is damaged: {cause}. Replace it with {URL}/{path.name}.")


def _decode_archive(
    path: Path, expected_character_count: int, side: int = DEFAULT_IMAGE_SIZE
) -> tuple[dict[str, Tensor], str]:
    """Return the drawings, sorted by character and inverted to white on black, and the character names as JSON."""
    try:
        with ZipFile(path) as archive:
            matches = filter(None, map(_DRAWING_PATH.search, archive.namelist()))
            members = sorted((match[1], match[2], match.string) for match in matches)
            drawing_counts = Counter(character_name for character_name, _, _ in members)
            has_all_drawings = set(drawing_counts.values()) == {DRAWINGS_PER_CHARACTER}
            if len(drawing_counts) != expected_character_count or not has_all_drawings:
                raise _create_archive_error(
                    path,
                    f"it has {len(members):,} drawings of {len(drawing_counts)} characters, "
                    f"and should have {DRAWINGS_PER_CHARACTER} each of {expected_character_count}",
                )
            validate_unpacked_size(sum(member.file_size for member in archive.infolist()))
            logger.info("Decoding %s into the cache.", path.name)
            drawings = np.stack([_decode_drawing(archive.read(member_name), side) for _, _, member_name in members])
    except (BadZipFile, EOFError, OSError, SyntaxError, zlib.error) as error:  # Pillow raises SyntaxError.
        raise _create_archive_error(path, error) from None
    return {"drawings": torch.from_numpy(255 - drawings)}, json.dumps(list(drawing_counts))


def _decode_drawing(png: bytes, side: int) -> np.ndarray:
    # Convert to greyscale first: Pillow resizes a 1-bit image by nearest neighbour, whatever the filter.
    return np.asarray(Image.open(BytesIO(png)).convert("L").resize((side, side), Image.Resampling.LANCZOS))
