"""Turns uploaded files into thumbnails and embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.inference.predictor import Predictor
from tasksuite.readers.image_conversion import render_preview
from tasksuite.readers.image_decoding import EncodedImage

MAX_THUMBNAIL_SIDE = 128
MIN_THUMBNAIL_SIDE = 8  # A thinner image is stretched, so that it stays visible.


@dataclass(frozen=True)
class ImageRecord:
    """An uploaded image. `class_id` is None while it is unlabelled."""

    name: str
    thumbnail: bytes  # PNG
    embedding: Tensor
    class_id: str | None = None


def _render_thumbnail(upload: EncodedImage) -> bytes:
    preview = render_preview(upload)
    scale = min(1, MAX_THUMBNAIL_SIDE / max(preview.size))
    size = [max(MIN_THUMBNAIL_SIDE, round(side * scale)) for side in preview.size]
    buffer = BytesIO()
    preview.resize(size, reducing_gap=2).save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def read_uploads(predictor: Predictor, uploads: Sequence[EncodedImage]) -> tuple[list[ImageRecord], list[str]]:
    """Decode and embed image files.

    Args:
        predictor: Embeds the images. Any value range that it lacks is fitted on them, in place.
        uploads: The files. They are read together, so that the fitted range covers them all. If that fails, each half
            is read separately, which isolates the files that cannot be read.

    Returns:
        An unlabelled record for each file that can be read, and an error message for each other.
    """
    if not uploads:
        return [], []
    try:
        thumbnails = [_render_thumbnail(upload) for upload in uploads]
        embeddings = predictor.embed_inputs(list(uploads), fit=True)
        if not embeddings.isfinite().all():
            raise UsageError(f"{uploads[0].name} gives an embedding that is not finite. Check its pixel values.")
    except UsageError as error:
        if len(uploads) == 1:
            return [], [str(error)]
        middle = len(uploads) // 2
        first_records, first_errors = read_uploads(predictor, uploads[:middle])
        last_records, last_errors = read_uploads(predictor, uploads[middle:])
        return first_records + last_records, first_errors + last_errors
    names = [upload.name for upload in uploads]
    return [ImageRecord(*fields) for fields in zip(names, thumbnails, embeddings, strict=True)], []
