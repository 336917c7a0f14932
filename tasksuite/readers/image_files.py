"""Lists and reads the files in directories and zips, and opens images with Pillow."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import NamedTuple
from unicodedata import normalize
from zipfile import BadZipFile, ZipFile, ZipInfo

import torch
from PIL import Image

from tasksuite.core.errors import UsageError, validate_unpacked_size

# Pillow only recognises some of these, and for the others it would start another program.
_UNSUPPORTED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_SYSTEM_FILE_NAMES = {
    "__macosx",
    "__pycache__",
    "$recycle.bin",
    "@eadir",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "thumbs.db",
}
_MIN_THREADED_BYTES = 2**14  # Threads only slow the decoding of files with fewer bytes.
_ZIP_LOCK = Lock()
_BATCH_SIZE = 256  # Files being decoded, so that memory does not grow with their number.
# Pillow raises SyntaxError for some damage, and zipfile raises RuntimeError for a password.
READ_ERRORS = (
    *(BadZipFile, EOFError, OSError, RuntimeError, SyntaxError, ValueError, zlib.error),
    Image.DecompressionBombError,
)


class ImageFile(NamedTuple):
    """A file in a directory or a zip. Despite the name, it need not be an image."""

    root: Path  # The directory or zip.
    name: str  # The path relative to `root`, with forward slashes.
    signature: str  # The size, and then the modification time or the CRC.
    box: tuple[int, int, int, int] | None = None  # The crop: left, top, right, bottom.

    def __str__(self) -> str:
        return str(self.root / self.name)


def compute_file_signature(path: Path) -> str:
    """Return the size and modification time of a file, as a string that changes when the file does."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def compute_cache_key(sources: Iterable[object]) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the values' representations, which are streamed."""
    digest = sha256()
    for source in sources:
        digest.update(ascii(source).encode())
    return digest.hexdigest()[:16]


def hash_file_identity(file: ImageFile) -> bytes:
    """Return a cache key that changes when the file does."""
    return sha256(ascii((file.root.absolute(), file.name, file.signature)).encode()).digest()[:16]


def hash_listing(files: Sequence[ImageFile]) -> str:
    """Return a hash of the files' names and signatures, which does not change when their root moves."""
    return compute_cache_key(f"{file.name} {file.signature}" for file in files)


@cache
def _get_formats() -> dict[str, str]:
    """Return Pillow's format name for each supported file suffix."""
    extensions = Image.registered_extensions() | {".mpo": "JPEG"}
    return {
        suffix: name for suffix, name in extensions.items() if name in Image.OPEN and name not in _UNSUPPORTED_FORMATS
    }


def is_image_name(name: str) -> bool:
    """Return whether the suffix of `name` is that of an image format that can be decoded."""
    return name[name.rfind(".") :].lower() in _get_formats()


def create_file_entry(path: Path) -> ImageFile:
    """Return the `ImageFile` of one path, or raise a UsageError if it is not a file."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    return ImageFile(path.parent, path.name, compute_file_signature(path))


def list_image_files(root: Path) -> list[ImageFile]:
    """Return the results of `list_files` that have an image suffix."""
    return [file for file in list_files(root) if is_image_name(file.name)]


def list_files(root: Path) -> list[ImageFile]:
    """Return the files at any depth of a directory or zip, sorted by name, without hidden and system files.

    Raises:
        UsageError: If `root` is neither a readable directory nor a zip.
    """
    try:
        if root.is_dir():
            files = list(_walk_directory(root, "", frozenset()))
        else:
            _, members = _get_zip_members(root)
            files = [ImageFile(root, name, f"{member.file_size} {member.CRC}") for name, member in members.items()]
    except READ_ERRORS as error:
        raise UsageError(f"Cannot read {root} as a directory or zip of images: {error}.") from None
    return sorted(files, key=lambda file: normalize("NFC", file.name))


def _is_hidden(name: str) -> bool:
    return name.lower() in _SYSTEM_FILE_NAMES or (name.startswith(".") and name != ".")


def _walk_directory(root: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[ImageFile]:
    directory = (root / prefix).resolve()
    if directory in ancestors:  # A symbolic link to an ancestor would recurse forever.
        return
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not _is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(root, f"{prefix}{entry.name}/", ancestors | {directory})
        else:
            status = entry.stat(follow_symlinks=entry.is_file())  # A broken link is reported when it is read.
            yield ImageFile(root, prefix + entry.name, f"{status.st_size} {status.st_mtime_ns}")


def _get_zip_members(path: Path) -> tuple[ZipFile, dict[str, ZipInfo]]:
    # The process ID is part of the cache key, because a forked process must not share the file offset.
    return _open_zip(path.absolute(), compute_file_signature(path), os.getpid())


@lru_cache(maxsize=8)
def _open_zip(path: Path, signature: str, process_id: int) -> tuple[ZipFile, dict[str, ZipInfo]]:
    """Open a zip, and return it with its non-hidden files by name. The other arguments only key the cache."""
    archive = ZipFile(path)
    members = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/").removeprefix("./")
        if not member.flag_bits & 0x800:  # macOS writes UTF-8, without setting the flag.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if not name.endswith("/") and not any(map(_is_hidden, name.split("/"))):
            members[name] = member
    # A corrupt name could hide an image, or move it to a new directory. Opening a member compares both stored names.
    file_counts = Counter(name.rpartition("/")[0] for name in members)
    for name, member in members.items():
        if not is_image_name(name) or file_counts[name.rpartition("/")[0]] == 1:
            with suppress(RuntimeError):  # A password is an error only in a file that is read.
                archive.open(member).close()
    return archive, members


def read_file_bytes(file: ImageFile, max_byte_count: int = -1) -> bytes:
    """Return the contents of `file`, up to `max_byte_count` unless that is -1.

    Raises:
        UsageError: If the file is missing or corrupt, or is a zip member above the size limit.
    """
    try:
        if not file.root.is_file():
            with open(os.path.join(file.root, file.name), "rb") as stream:  # noqa: PTH118, PTH123
                return stream.read(max_byte_count)
        with _ZIP_LOCK:
            archive, members = _get_zip_members(file.root)
            validate_unpacked_size(members[file.name].file_size)
            with archive.open(members[file.name]) as member:
                return member.read(max_byte_count)
    except (*READ_ERRORS, KeyError) as error:
        raise UsageError(f"{file} is damaged or missing: {error}. Replace or remove it.") from None


@cache
def _get_format_names() -> list[str]:
    """Return the distinct names of the supported image formats, such as `PNG`, for Pillow's `formats` argument."""
    return list(dict.fromkeys(_get_formats().values()))


def open_with_pillow(content: bytes) -> Image.Image:
    """Parse the header of an image in any format that Pillow decodes without another program."""
    return Image.open(BytesIO(content), formats=_get_format_names())


def create_damage_error(name: object, error: Exception) -> UsageError:
    """Return the error that names an image whose decoding raised `error`."""
    cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
    return UsageError(f"{name} is damaged: {cause}. Replace or remove it.")


def apply_to_image[Result](name: object, content: bytes, function: Callable[[Image.Image], Result]) -> Result:
    """Open `content` with Pillow and return `function(image)`. A decoding error is a UsageError that has `name`."""
    try:
        return function(open_with_pillow(content))
    except READ_ERRORS as error:
        raise create_damage_error(name, error) from None


def map_images[Result](function: Callable[[ImageFile], Result], files: Sequence[ImageFile]) -> Iterator[Result]:
    """Yield `function(file)` for each file in order, using threads where the files are large enough to gain."""
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        for start in range(0, len(files), _BATCH_SIZE):
            batch = files[start : start + _BATCH_SIZE]
            byte_count = sum(int(file.signature.partition(" ")[0]) for file in batch)
            is_small = byte_count < len(batch) * _MIN_THREADED_BYTES
            yield from (map if is_small else executor.map)(function, batch)


def map_opened_images[Result](
    files: Sequence[ImageFile], function: Callable[[Image.Image], Result]
) -> Iterator[Result]:
    """Yield `function(image)` for each file, in parallel. Each image is opened by Pillow, but not yet decoded."""

    def process_file(file: ImageFile) -> Result:
        return apply_to_image(
            file, read_file_bytes(file), lambda image: function(image.crop(file.box) if file.box else image)
        )

    return map_images(process_file, files)
