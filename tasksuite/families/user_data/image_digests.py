"""Digests of images, which are equal for two encodings of the same pixels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np
from PIL import Image, ImageOps

from tasksuite.core.blob_cache import BlobCache
from tasksuite.core.errors import UsageError
from tasksuite.core.progress import open_progress_bar
from tasksuite.readers.image_decoding import ImageSource, open_image
from tasksuite.readers.image_files import ImageFile, hash_file_identity, map_images, read_file_bytes
from tasksuite.readers.image_raster import convert_to_raster

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_BATCH_SIZE = 4096  # files per cache transaction, so that an interrupted pass keeps its progress


def compute_image_digest(source: ImageSource, use_draft: bool = False) -> bytes:
    """Return a digest of an image's decoded, upright pixels, whatever its format, compression or metadata.

    Args:
        source: A file, its bytes or a Pillow image.
        use_draft: Whether to decode a JPEG at an eighth of its size. Its digest can then match only another JPEG's.

    Raises:
        UsageError: If the image is damaged.
    """
    with open_image(source) as image:
        if isinstance(image, Image.Image):
            size = sorted(image.size)
            if use_draft:
                image.draft(None, (1, 1))
            ImageOps.exif_transpose(image, in_place=True)
            raster = convert_to_raster(image)
        else:
            raster = image
            size = sorted(raster.values.shape[1::-1])
    values = raster.values
    is_grey = values.shape[2] == 3 and all(np.array_equal(values[..., 0], values[..., band]) for band in (1, 2))
    if is_grey:
        values = values[..., :1]
    if values.dtype != np.uint8:
        values = values.astype(np.float64)
    digest = sha256(f"{size} {values.shape}".encode())
    has_band = raster.alpha_band is not None and np.ptp(raster.alpha_band) > 0
    for array in (values, raster.alpha, raster.alpha_band if has_band else None):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def compute_pixel_digests(files: Sequence[ImageFile]) -> list[bytes]:
    """Return digests that are equal for those of `files` that have equal pixels. They are cached on disk.

    If all files are JPEGs, only those whose drafts are equal are decoded in full.

    A damaged file gets a unique digest. It is reported when an episode or a check reads it.
    """
    if not all(file.name.lower().endswith(_JPEG_SUFFIXES) for file in files):
        return _fetch_digests(files, use_draft=False)
    digests = _fetch_digests(files, use_draft=True)
    counts = Counter(digests)
    candidates = [index for index, digest in enumerate(digests) if counts[digest] > 1]
    for index, digest in zip(candidates, _fetch_digests([files[index] for index in candidates], False), strict=True):
        digests[index] = digest
    return digests


def _fetch_digests(files: Sequence[ImageFile], use_draft: bool) -> list[bytes]:
    """Return a cached hash of each file's pixels. With `use_draft`, a JPEG is decoded at reduced resolution."""
    cache = BlobCache("jpeg-digests" if use_draft else "image-digests")

    def digest_file(file: ImageFile) -> bytes:
        try:
            return compute_image_digest(file, use_draft)
        except UsageError:
            return hash_file_identity(file)

    def digest_batch(batch: Sequence[ImageFile]) -> list[bytes]:
        def digest_uncached(indices: list[int]) -> Iterator[bytes]:
            return map_images(digest_file, [batch[index] for index in indices])

        return cache.fetch([hash_file_identity(file) for file in batch], digest_uncached)

    digests: list[bytes] = []
    with open_progress_bar("Comparing images", len(files)) as progress:
        for start in range(0, len(files), _BATCH_SIZE):
            digests += digest_batch(files[start : start + _BATCH_SIZE])
            progress.advance(len(digests) - start)
    return digests


def compute_byte_digests(files: Sequence[ImageFile]) -> list[bytes]:
    """Return digests that are equal for files with the same bytes. Only files that share their size are read."""
    # The signature of a zip member holds its checksum, and that of a file holds its modification time.
    is_zipped = all(root.is_file() for root in {file.root for file in files})
    indices_by_size = defaultdict[str, list[int]](list)
    for index, file in enumerate(files):
        indices_by_size[file.signature if is_zipped else file.signature.partition(" ")[0]].append(index)
    candidates = [index for indices in indices_by_size.values() if len(indices) > 1 for index in indices]
    digests = [hash_file_identity(file) for file in files]

    def digest_uncached(positions: list[int]) -> Iterator[bytes]:
        return (sha256(read_file_bytes(files[candidates[position]])).digest() for position in positions)

    candidate_digests = BlobCache("file-digests").fetch([digests[index] for index in candidates], digest_uncached)
    for index, digest in zip(candidates, candidate_digests, strict=True):
        digests[index] = digest
    return digests
