"""Reading a table file, in the format that its suffix names."""

import io
import lzma
import zlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from tasksuite.core.errors import MAX_UNPACKED_BYTES, UsageError, require_extra, validate_unpacked_size
from tasksuite.readers.csv_reader import read_csv
from tasksuite.readers.json_reader import read_json
from tasksuite.readers.table import Table, convert_frame
from tasksuite.readers.table_formats import (
    COMPRESSION_MODULES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    split_suffixes,
)
from tasksuite.readers.workbook_reader import read_workbook


def read_table(path: Path, tab: str | None = None, expected_columns: Sequence[str] = ()) -> Table:
    """Read a Parquet file, a workbook, JSON, or else delimited text. JSON and text may be compressed.

    Args:
        path: The file.
        tab: The worksheet of a workbook.
        expected_columns: Names that identify the header and the worksheet.

    Returns:
        The unparsed columns.

    Raises:
        UsageError: The file is missing, damaged, or not a table.
    """
    if not path.exists():
        raise UsageError(f"There is no file {path}.")
    suffix, compression = split_suffixes(path.name)
    if compression and suffix in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ".tar"):
        raise UsageError(f"{path} is a compressed {suffix} file. Unpack it first.")
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, tab, expected_columns)
    data = _read_bytes(path, compression)
    if suffix in JSON_SUFFIXES:
        return read_json(str(path), _decode_text(path, data))
    _decode_text(path, data)  # Only validates: the CSV reader decodes incrementally, which takes less memory.
    return read_csv(str(path), data, suffix, expected_columns)


def _read_bytes(path: Path, compression: str) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"The table {path} cannot be read: {error.strerror}.") from None
    if not compression:
        return data
    # Some Python builds lack Zstandard, so its module is imported only for such a file.
    try:
        codec_error = import_module(COMPRESSION_MODULES[".zst"]).ZstdError if compression == ".zst" else zlib.error
    except ImportError:
        raise UsageError(
            f"{path} cannot be decompressed, because this Python build lacks Zstandard. Give the uncompressed file."
        ) from None
    decompressed = io.BytesIO()
    try:
        with _open_compressed(io.BytesIO(data), compression) as stream:
            while chunk := stream.read(MAX_UNPACKED_BYTES // 64):
                decompressed.write(chunk)
                validate_unpacked_size(decompressed.tell())
    except (BadZipFile, EOFError, OSError, RuntimeError, lzma.LZMAError, codec_error) as error:
        raise UsageError(f"{path} cannot be decompressed ({error}). Give the uncompressed file.") from None
    return decompressed.getvalue()


def _open_compressed(stream: io.BytesIO, compression: str) -> IO[bytes]:
    if compression != ".zip":
        return import_module(COMPRESSION_MODULES[compression]).open(stream)
    archive = ZipFile(stream)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/") and not name.endswith("/")]
    if len(names) != 1:
        raise BadZipFile(f"the zip archive holds {len(names)} files, and not one")
    return archive.open(names[0])


def _decode_text(path: Path, data: bytes) -> str:
    remedy = "Save it as UTF-8 text (in a spreadsheet, as CSV UTF-8)."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. {remedy}") from None
    if 0 in data:
        line = len(data[: data.index(0) + 1].splitlines())
        raise UsageError(f"{path}, line {line}: a zero byte is not text. {remedy}")
    return text


def _read_parquet(path: Path) -> Table:
    require_extra("pyarrow", "tables", "Reading a Parquet file")
    from pyarrow import ArrowException, parquet

    try:
        if path.is_dir():
            arrow_table = parquet.read_table(path, page_checksum_verification=True)
        else:
            with path.open("rb") as stream:
                arrow_table = parquet.ParquetFile(stream, page_checksum_verification=True).read()
        frame = arrow_table.to_pandas(integer_object_nulls=True)  # As floats, long identifiers would lose digits.
    except (ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet ({str(error).strip()}). Export the table again.") from None
    return convert_frame(frame, str(path), range(1, len(frame) + 1))
