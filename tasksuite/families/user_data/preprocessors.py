"""Selects the preprocessor that converts a user's inputs to a learner's. It is plain data, stored with a run."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete, Space
from pydantic import BaseModel, Field

from tasksuite import spaces
from tasksuite.families.user_data import image_fitting
from tasksuite.families.user_data.array_items import convert_item, create_kind_error, is_channels_last, sample_rows
from tasksuite.families.user_data.array_preprocessor import ArrayPreprocessor, fit_array_preprocessor
from tasksuite.families.user_data.columns import TablePreprocessor
from tasksuite.families.user_data.examples import Examples
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.input_scale import InputScale, measure_input_scale
from tasksuite.families.user_data.schemas import list_table_warnings
from tasksuite.readers.image_conversion import UNIT_RANGE, Fit
from tasksuite.readers.image_decoding import ImageSource
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.sampling.pools import LazyItems, to_float


class TextPreprocessor(BaseModel):
    """Encodes texts as padded UTF-8 bytes."""

    kind: Literal["texts"] = "texts"

    @property
    def space(self) -> spaces.Text:
        return spaces.Text()

    def create_items(self, examples: Examples) -> LazyItems:
        """Return every example's bytes, of shape `item byte`, encoded on demand.

        Raises:
            UsageError: The inputs are not text.
        """
        if examples.kind != "texts":
            raise create_kind_error("text", examples)
        texts = examples.inputs
        length = min(spaces.MAX_TEXT_BYTES, max(1, *(len(text.encode(errors="replace")) for text in texts)))
        return LazyItems(
            lambda rows: spaces.encode_texts([texts[row] for row in rows], length),
            torch.arange(len(texts)),
            compute_cache_key(texts),
        )


Preprocessor = Annotated[
    ImagePreprocessor | TextPreprocessor | ArrayPreprocessor | TablePreprocessor, Field(discriminator="kind")
]


def fit_preprocessor(
    examples: Examples, rows: np.ndarray, side: int | None, fit: Fit, vocabulary: int | None
) -> Preprocessor:
    """Choose and fit the preprocessor of a data set.

    Args:
        examples: The data set.
        rows: The training or support rows.
        side: `family.image_size`.
        fit: `family.fit`.
        vocabulary: `family.vocabulary`.

    Returns:
        The preprocessor. Arrays get that of images only if they are unambiguously images.

    Raises:
        UsageError: The inputs cannot be represented without loss.
    """
    if examples.kind == "columns":
        return TablePreprocessor.fit(examples, rows)
    if examples.kind == "texts":
        return TextPreprocessor()
    if examples.kind == "files":
        return _fit_input_scale(image_fitting.fit_file_preprocessor(examples, rows, side, fit), examples, rows)
    items = {row: examples.inputs[row] for row in sample_rows(rows)}
    probes = [
        item if isinstance(item, ImageSource) else convert_item(item, examples, row) for row, item in items.items()
    ]
    arrays = [probe for probe in probes if isinstance(probe, np.ndarray)]
    if vocabulary and not arrays:
        raise create_kind_error("arrays of tokens", examples)
    preprocessor = None if vocabulary else image_fitting.fit_item_preprocessor(examples, rows, probes, side, fit)
    return _fit_input_scale(preprocessor or fit_array_preprocessor(examples, arrays, vocabulary), examples, rows)


def _fit_input_scale(
    preprocessor: ImagePreprocessor | ArrayPreprocessor, examples: Examples, rows: np.ndarray
) -> ImagePreprocessor | ArrayPreprocessor:
    """Record the scale of `rows`, unless one is recorded already, or the inputs are tokens or 8-bit images."""
    has_arbitrary_scale = (
        preprocessor.is_deep if isinstance(preprocessor, ImagePreprocessor) else not preprocessor.vocabulary
    )
    if preprocessor.input_scale is not None or not has_arbitrary_scale or examples.kind == "columns":
        return preprocessor
    scale = _measure_scale(preprocessor, examples, rows)
    if scale is None or not scale.is_representative:
        return preprocessor
    return preprocessor.model_copy(update={"input_scale": scale})


def _measure_scale(preprocessor: Preprocessor, examples: Examples, rows: np.ndarray) -> InputScale | None:
    """Return the magnitude statistics of a sample of `rows` after preprocessing, or None if all are zero."""
    sample = preprocessor.create_items(examples).index_select(0, torch.tensor(sample_rows(rows)))
    return measure_input_scale(to_float(sample).numpy())


def list_scale_warnings(preprocessor: Preprocessor, examples: Examples) -> list[str]:
    """Return a warning if arrays or high-bit-depth images appear to be on another scale than the fitted ones.

    Args:
        preprocessor: The preprocessor of a run or a predictor.
        examples: Test data, a support or queries.
    """
    if not isinstance(preprocessor, ImagePreprocessor | ArrayPreprocessor):
        return []
    if preprocessor.input_scale is None or examples.kind == "ready":
        return []
    scale = _measure_scale(preprocessor, examples, np.arange(len(examples)))
    mismatch = preprocessor.input_scale.describe_mismatch(scale) if scale else None
    if mismatch is None:
        return []
    return [f"The inputs of {examples.source} {mismatch}. Check their unit, bit depth and normalization."]


def complete_preprocessor(preprocessor: Preprocessor, examples: Examples, rows: np.ndarray) -> Preprocessor:
    """Fit on new data the image ranges, background and input scale that a run's preprocessor lacks.

    Args:
        preprocessor: The preprocessor of a run or a predictor. Nothing that it has already fitted changes.
        examples: The new data, such as a support of 12-bit images for a run trained on photographs.
        rows: The rows to fit on.

    Returns:
        The completed preprocessor, or the same one if it is for a table or for text.
    """
    if isinstance(preprocessor, ImagePreprocessor):
        preprocessor = image_fitting.complete_image_preprocessor(preprocessor, examples, rows)
    if isinstance(preprocessor, ImagePreprocessor | ArrayPreprocessor):
        return _fit_input_scale(preprocessor, examples, rows)
    return preprocessor


def to_format_1(preprocessor: Preprocessor) -> Preprocessor:
    """Return `preprocessor` with the legacy image decoding, which a predictor in storage format 1 was fitted with."""
    if isinstance(preprocessor, ImagePreprocessor):
        return preprocessor.model_copy(update={"format_1_decoding": True})
    return preprocessor


def create_preprocessor_for_space(space: Space[Any], ink: bool) -> Preprocessor:
    """Return the preprocessor of a user's inputs for a family that generates its own.

    Args:
        space: The family's input space.
        ink: Whether its images are light drawings on a dark background.
    """
    if isinstance(space, spaces.Text):
        return TextPreprocessor()
    if spaces.is_image(space) and space.shape[0] in (1, 3) and (space.low.min(), space.high.max()) == UNIT_RANGE:
        return ImagePreprocessor(shape=space.shape, fit="squeeze", ink=ink)  # type: ignore[arg-type]
    if isinstance(space, Discrete | MultiDiscrete):
        size = space.n if isinstance(space, Discrete) else space.nvec
        return ArrayPreprocessor(shape=space.shape or (), vocabulary=int(np.max(size + space.start)))
    return ArrayPreprocessor(shape=space.shape or ())


def list_input_warnings(preprocessor: Preprocessor, examples: Examples) -> list[str]:
    """Return the warnings about how a support's or queries' inputs differ from the fitted ones.

    Raises:
        UsageError: An input is invalid.
    """
    return list_table_warnings(examples, preprocessor) + list_scale_warnings(preprocessor, examples)


def describe_preprocessor(preprocessor: Preprocessor) -> list[str]:
    """Return notes for the user on how the inputs were interpreted, unless they are ordinary 8-bit images."""
    if isinstance(preprocessor, ArrayPreprocessor) and not preprocessor.vocabulary:
        shape = preprocessor.shape
        if is_channels_last(shape) and min(shape[:2]) >= image_fitting.MIN_SIDE:
            return [
                f"Arrays of shape {list(shape)} keep their axes and values, as they are neither 8-bit images nor "
                "floats from 0 to 1. If they are images, move the channel axis first, or set family.image_size."
            ]
    if not isinstance(preprocessor, ImagePreprocessor):
        return []
    value_ranges = {preprocessor.integer_range, preprocessor.float_range}
    notes = [
        f"Image values from {low:g} to {high:g} are scaled to 0 to 1."
        for low, high in sorted(filter(None, value_ranges - {UNIT_RANGE}))
    ]
    if preprocessor.shape[0] not in (1, 3):
        notes.append(f"Each image's bands, pages or frames are read as {preprocessor.shape[0]} channels.")
    return notes
