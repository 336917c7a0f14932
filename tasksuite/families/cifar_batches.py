"""Reads CIFAR-100 in its publisher's formats: the Python or the binary version, as an archive or unpacked."""

import pickle
import tarfile
import zlib
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tasksuite.core.errors import UsageError, validate_unpacked_size

BYTES_PER_IMAGE = 3 * 32 * 32
BATCH_NAMES = {"cifar-100-binary": ("train.bin", "test.bin"), "cifar-100-python": ("train", "test")}
_READ_ERRORS = (
    *(AttributeError, EOFError, LookupError, MemoryError, OSError, OverflowError, TypeError, ValueError),
    *(pickle.UnpicklingError, tarfile.TarError, zlib.error),
)


class _ArrayStub:
    """Records the pickled state of an array or a dtype, so that NumPy never receives untrusted shapes or types."""

    state: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        """Record the constructor `arguments` of a pickled NumPy array or dtype, without building it."""
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Record the pickled `state` of a NumPy array or dtype, without applying it."""
        self.state = state

    def to_image_rows(self) -> np.ndarray:
        """Return the array's buffer as uint8, with one row of `BYTES_PER_IMAGE` bytes for each image."""
        if self.state:
            is_fortran_order, buffer = self.state[-2:]
        else:  # Protocol 5 passes them as arguments.
            is_fortran_order = self.arguments[3] == "F"
            buffer = self.arguments[0]
        return np.frombuffer(buffer, np.uint8).reshape(-1, BYTES_PER_IMAGE, order="F" if is_fortran_order else "C")


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads built-in values and stubs of arrays, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _ArrayStub
        if (module, name) == ("_codecs", "encode"):  # Python 3 writes bytes this way in the old protocols.
            return lambda text, encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"the pickle refers to {module}.{name}, and only arrays are allowed")


def find_batch_files(directory: Path) -> list[Path]:
    """Return the batch files or the archive of the first version in `directory`, or [] if there is none."""
    for version, names in BATCH_NAMES.items():
        for candidates in (
            [directory / version / name for name in names],
            [directory / name for name in names],
            [directory / f"{version}.tar.gz"],
        ):
            paths = [path for path in candidates if path.is_file()]
            if paths:
                return paths
    return []


def read_batch_file(path: Path, class_names: Sequence[str]) -> list[tuple[str, bytes]]:
    """Return the class name and the pixels of each image in a file.

    Args:
        path: A `.tar.gz` archive or one batch.
        class_names: The name of each fine label.

    Raises:
        UsageError: If the file is corrupt or is not CIFAR-100.
    """
    try:
        images = [image for name, content in _read_batches(path) for image in _parse_batch(name, content)]
        if not images:
            raise ValueError("the CIFAR-100 file contains no images")
        if not {label for label, _ in images} <= set(range(len(class_names))):
            raise ValueError(f"the file's class labels are not from 0 to {len(class_names) - 1}")
        return [(class_names[label], pixels) for label, pixels in images]
    except _READ_ERRORS as error:
        raise UsageError(f"{path} is damaged or is not CIFAR-100: {error}. Replace it.") from None


def _read_batches(path: Path) -> list[tuple[str, bytes]]:
    """Return the name and the bytes of each batch in an archive, or of the one batch that `path` is."""
    if not path.name.endswith(".tar.gz"):
        return [(path.name, path.read_bytes())]
    batch_names = {name for names in BATCH_NAMES.values() for name in names}
    batches = []
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            validate_unpacked_size(member.offset_data + member.size)
            name = PurePosixPath(member.name).name
            file = archive.extractfile(member) if name in batch_names else None
            if file is not None:
                batches.append((name, file.read()))
        assert archive.fileobj is not None
        archive.fileobj.read(2**24)  # gzip verifies its checksum only at the end of the stream.
    return batches


def _parse_batch(name: str, content: bytes) -> list[tuple[int, bytes]]:
    """Return the fine label and the pixels of each image."""
    if name.endswith(".bin"):  # A record is a coarse label, a fine label and the pixels.
        records = np.frombuffer(content, np.uint8).reshape(-1, 2 + BYTES_PER_IMAGE)
        return [(int(record[1]), record[2:].tobytes()) for record in records]
    unpickled = _RestrictedUnpickler(BytesIO(content), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in unpickled.items()}
    rows = batch["data"].to_image_rows()
    return [(label, row.tobytes()) for label, row in zip(batch["fine_labels"], rows, strict=True)]
