"""The file name suffixes of tables. This module imports no parser, so it is cheap to import."""

from pathlib import Path, PurePosixPath

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
COMPRESSION_SUFFIXES = (*COMPRESSION_MODULES, ".zip")
TABLE_SUFFIXES = (
    *TEXT_SUFFIXES,
    *PARQUET_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    *(suffix + compression for suffix in TEXT_SUFFIXES for compression in COMPRESSION_SUFFIXES),
)


def is_table_path(path: Path) -> bool:
    """Return whether `path` is read as a table, unless it is an image. A Parquet data set may be a directory."""
    if path.is_dir():
        return path.suffix.lower() in PARQUET_SUFFIXES
    return path.is_file() and (path.suffix.lower() != ".zip" or path.name.lower().endswith(TABLE_SUFFIXES))


def split_suffixes(file_name: str) -> tuple[str, str]:
    """Return the lower-case format and compression suffixes of `file_name`, such as `(".csv", ".gz")`."""
    path = PurePosixPath(file_name.lower())
    if path.suffix in COMPRESSION_SUFFIXES:
        return PurePosixPath(path.stem).suffix, path.suffix
    return path.suffix, ""
