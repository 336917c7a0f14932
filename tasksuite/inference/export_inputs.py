"""The inputs of an exported program: their description, and their validation and preprocessing in the graph."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tasksuite import spaces
from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import assert_async, assert_tensor_metadata
from tasksuite.families.user_data.array_preprocessor import ArrayPreprocessor
from tasksuite.families.user_data.columns import CategoricalColumn, NumericColumn, TablePreprocessor
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.families.user_data.preprocessors import Preprocessor
from tasksuite.nn.ink import normalize_ink
from tasksuite.nn.resampling import AxisMapping, convert_size, create_axis_mapping, resample_images
from tasksuite.readers.image_conversion import UNIT_RANGE
from tasksuite.readers.table_schema import DateFormat, NumberFormat, TableSchema

_FIXED_POINT_LUMA_WEIGHTS = (19595, 38470, 7471)  # Pillow's, with the denominator 2**16.
_FIT_DESCRIPTIONS = {"squeeze": "stretched", "crop": "cropped at the centre", "pad": "padded with white"}


class ProgramInput(ABC):
    """The one tensor that an exported program takes.

    Attributes:
        dtype: Its dtype. The program refuses any other.
        shape: The size of each axis, or its name if the size is dynamic.
    """

    dtype: torch.dtype
    shape: tuple[int | str, ...]

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if isinstance(size, str)]

    def describe(self) -> dict[str, Any]:
        """Return the description that the program's archive stores."""
        return {"dtype": str(self.dtype).removeprefix("torch."), "shape": list(self.shape), **self._describe_values()}

    def encode(self, x: Tensor) -> Tensor:
        """Validate `x` and convert it to the learner's inputs, with traceable operations."""
        assert_tensor_metadata(x, dtype=self.dtype)
        return self._encode_values(x)

    def convert_to_queries(self, x: Tensor) -> Any:
        """Return the argument of `Predictor.predict` that is equivalent to `x`."""
        return x.numpy()

    @abstractmethod
    def create_example(self, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return random valid inputs. Any other dynamic sizes vary with `batch_size`, and exceed it."""

    @abstractmethod
    def _describe_values(self) -> dict[str, Any]: ...

    @abstractmethod
    def _encode_values(self, x: Tensor) -> Tensor: ...


def _create_crop_mapping(input_size: int, output_size: int, step: Tensor) -> AxisMapping:
    """Return the mapping of the central `step * output_size` pixels. Pillow stores their bounds in float32."""
    crop_size = step * output_size
    start = (convert_size(input_size) - crop_size) / 2
    box_size = (start + crop_size).float() - start.float()
    indices = torch.arange(output_size, dtype=torch.float64)
    return AxisMapping(indices, start.float().double(), box_size.double() / output_size, convert_size(output_size))


def _create_pad_mapping(input_size: int, output_size: int, scale: Tensor) -> tuple[AxisMapping, Tensor]:
    """Return the mapping that resizes an axis by `scale` and centres it, and a mask that is False on the padding."""
    resized_size = (convert_size(input_size) * scale).round().clamp(min=1)
    indices = torch.arange(output_size, dtype=torch.float64) - ((output_size - resized_size) / 2).floor()
    clamped_indices = torch.minimum(indices.clamp(min=0), resized_size - 1)
    mapping = AxisMapping(clamped_indices, convert_size(0), convert_size(input_size) / resized_size, resized_size)
    return mapping, clamped_indices == indices


class _ImageInput(ProgramInput):
    def __init__(self, preprocessor: ImagePreprocessor) -> None:
        if preprocessor.format_1_decoding:
            raise UsageError(
                "This predictor is in storage format 1, whose image decoding cannot be exported. Adapt its run again."
            )
        self._preprocessor = preprocessor
        channel_count = preprocessor.shape[0]
        self._is_rgb = not preprocessor.is_deep and channel_count in (1, 3)
        self._value_range = preprocessor.float_range or preprocessor.integer_range or (0, 255)
        self.dtype = torch.float32 if preprocessor.is_deep else torch.uint8
        self.shape = ("batch", "height", "width", 3 if self._is_rgb else channel_count)

    def _describe_values(self) -> dict[str, Any]:
        preprocessor = self._preprocessor
        _, height, width = preprocessor.shape
        return {
            "kind": "image",
            "range": list(self._value_range),
            "channels": "RGB" if self._is_rgb else "as stored",
            "resize": {"height": height, "width": width, "fit": preprocessor.fit, "filter": "lanczos"},
            "background": preprocessor.background,
            "instructions": (
                "Pass decoded, upright, opaque images of any one size, with the channel axis last. Do not resize or "
                f"normalize them: in the program they are {_FIT_DESCRIPTIONS[preprocessor.fit]} to {height} x {width} "
                "pixels, and scaled. Composite a transparent image over the grey level `background`, or white if null."
            ),
        }

    def create_example(self, batch_size: int, generator: torch.Generator) -> Tensor:
        _, height, width = self._preprocessor.shape
        size = (height + batch_size + 4, max(height, width) + 2 * batch_size + 9)
        patches = torch.rand(batch_size, int(self.shape[-1]), 4, 4, generator=generator)
        low, high = self._value_range
        images = low + (high - low) * functional.interpolate(patches, size, mode="bilinear")
        return images.movedim(1, -1).contiguous().to(self.dtype)

    def _encode_values(self, x: Tensor) -> Tensor:
        preprocessor = self._preprocessor
        images = x.movedim(-1, 1)
        if self._is_rgb:
            if preprocessor.shape[0] == 1:
                weights = torch.tensor(_FIXED_POINT_LUMA_WEIGHTS)[:, None, None]
                images = ((images.long() * weights).sum(1, keepdim=True) + 2**15) // 2**16
            images = self._resize_images(images, white=255) / 255
        else:
            images = self._resize_values(images)
        return normalize_ink(images) if preprocessor.ink else images

    def _resize_values(self, images: Tensor) -> Tensor:
        low, high = self._value_range
        images = (images.double() - low) / (high - low)
        minima = images.amin((1, 2, 3), keepdim=True).clamp(max=0)
        maxima = images.amax((1, 2, 3), keepdim=True).clamp(min=1)
        max_excess = 0.5 if self._value_range == UNIT_RANGE and self.shape[-1] == 3 else 64  # As in `predict`.
        is_valid = (minima >= -max_excess) & (maxima <= 1 + max_excess)
        assert_async(is_valid.all(), f"The pixel values must be finite, and on the scale from {low:g} to {high:g}.")
        return self._resize_images(images, white=1).clamp(minima.float(), maxima.float())

    def _resize_images(self, images: Tensor, white: int) -> Tensor:
        """Reproduce `image_conversion.resize_image` for images of shape `batch channel height width`."""
        fit = self._preprocessor.fit
        _, height, width = self._preprocessor.shape
        rows = create_axis_mapping(images.shape[2], height)
        columns = create_axis_mapping(images.shape[3], width)
        if fit == "crop":
            step = torch.minimum(rows.step, columns.step)
            rows = _create_crop_mapping(images.shape[2], height, step)
            columns = _create_crop_mapping(images.shape[3], width, step)
        if fit != "pad":
            return resample_images(images, rows, columns, "lanczos", is_8_bit=self._is_rgb)
        scale = torch.minimum(
            convert_size(height) / convert_size(images.shape[2]), convert_size(width) / convert_size(images.shape[3])
        )
        rows, row_mask = _create_pad_mapping(images.shape[2], height, scale)
        columns, column_mask = _create_pad_mapping(images.shape[3], width, scale)
        resized = resample_images(images, rows, columns, "lanczos", is_8_bit=self._is_rgb)
        return torch.where(row_mask[:, None] & column_mask, resized, white)


class _ArrayInput(ProgramInput):
    """The input of an exported program whose predictor takes numeric arrays or token IDs."""

    def __init__(self, preprocessor: ArrayPreprocessor, schema: TableSchema) -> None:
        self._preprocessor = preprocessor
        self._schema = schema
        self.dtype = torch.int64 if preprocessor.vocabulary else torch.float32
        self.shape = ("batch", *preprocessor.shape)

    def _describe_values(self) -> dict[str, Any]:
        vocabulary = self._preprocessor.vocabulary
        if vocabulary:
            return {"kind": "tokens", "range": [0, vocabulary - 1], "instructions": "Pass token indices."}
        return {
            "kind": "array",
            "columns": [{"name": name, "unit": get_unit(self._schema, name)} for name in self._schema.array_columns],
            "instructions": "Pass finite values, in the units and order of the support's inputs.",
        }

    def create_example(self, batch_size: int, generator: torch.Generator) -> Tensor:
        preprocessor = self._preprocessor
        shape = (batch_size, *preprocessor.shape)
        if preprocessor.vocabulary:  # A space's first token may be 1.
            return torch.randint(
                min(1, preprocessor.vocabulary - 1), preprocessor.vocabulary, shape, generator=generator
            )
        scale = preprocessor.input_scale
        low, high = (scale.minimum, scale.max_peak) if scale else (-1, 1)
        return low + (high - low) * torch.rand(shape, generator=generator)

    def _encode_values(self, x: Tensor) -> Tensor:
        vocabulary = self._preprocessor.vocabulary
        if vocabulary:
            assert_async(((x >= 0) & (x < vocabulary)).all(), f"The tokens must be from 0 to {vocabulary - 1}.")
        else:
            assert_async(x.isfinite().all(), "The inputs must be finite.")
        return x


class _TableInput(ProgramInput):
    dtype = torch.float64  # float32 would round a date to two minutes.

    def __init__(self, preprocessor: TablePreprocessor, schema: TableSchema) -> None:
        self._columns = preprocessor.columns
        self._schema = schema
        self.shape = ("batch", len(self._columns))

    def _get_date_format(self, column: NumericColumn) -> DateFormat:
        column_format = self._schema.formats.get(column.name)
        return column_format if isinstance(column_format, DateFormat) else DateFormat()

    def _describe_column(self, column: NumericColumn | CategoricalColumn) -> dict[str, Any]:
        description = {"name": column.name, "kind": column.kind}
        if isinstance(column, CategoricalColumn):
            return description | {"categories": column.values}
        if column.kind == "number":
            return description | {"unit": get_unit(self._schema, column.name)}
        is_duration = self._get_date_format(column).is_duration
        return description | {"unit": "seconds" if is_duration else "seconds since 1970-01-01 UTC"}

    def _describe_values(self) -> dict[str, Any]:
        return {
            "kind": "table",
            "columns": [self._describe_column(column) for column in self._columns],
            "instructions": (
                "Pass the columns in the order of `columns`. A number or a date is unscaled, in its `unit`. A category "
                "is its index in `categories`, ignoring case, or -1 if it is not listed. A missing value is NaN."
            ),
        }

    def create_example(self, batch_size: int, generator: torch.Generator) -> Tensor:
        columns = []
        for column in self._columns:
            if isinstance(column, CategoricalColumn):
                values = torch.randint(-1, column.width, (batch_size,), generator=generator).double()
            else:
                values = column.mean + column.scale * torch.randn(batch_size, generator=generator).double()
            columns.append(values.round() if column.kind == "date" else values)
        example = torch.stack(columns, 1)
        if len(columns) > 1:  # `predict` refuses a row without any value.
            example[1:2, ::2] = torch.nan
            example[2:3, 1::2] = torch.nan
        return example

    def convert_to_queries(self, x: Tensor) -> Any:
        import pandas as pd

        series: dict[str, Any] = {}
        for column, values in zip(self._columns, x.numpy().T, strict=True):
            if isinstance(column, CategoricalColumn):
                names = [*column.values, "unlisted " + max(column.values, key=len)]
                series[column.name] = ["" if np.isnan(index) else names[int(index)] for index in values]
            elif column.kind == "number":
                series[column.name] = values
            elif self._get_date_format(column).is_duration:
                series[column.name] = pd.to_timedelta(values, unit="s")
            else:
                has_time_zone = self._get_date_format(column).time_zone in ("utc", "offset")
                series[column.name] = pd.to_datetime(values, unit="s", utc=has_time_zone)
        return pd.DataFrame(series)

    def _encode_values(self, x: Tensor) -> Tensor:
        assert_async(~x.isinf().any(), "The inputs must be finite, or NaN where a value is missing.")
        encodings = []
        for column, values in zip(self._columns, x.split(1, 1), strict=True):
            is_missing = values.isnan()
            if isinstance(column, NumericColumn):
                encodings.append(((values - column.mean) / column.scale).nan_to_num())
                encodings += [is_missing] if column.gaps else []
                continue
            indices = torch.where(is_missing, column.values.index("") if "" in column.values else -1, values)
            is_valid = (indices == indices.round()) & (indices >= -1) & (indices < column.width)
            # The message omits the column's name, because PyTorch writes it into generated source code.
            position = self._columns.index(column)
            assert_async(is_valid.all(), f"Column {position} must hold category indices from -1 to {column.width - 1}.")
            encodings.append(indices == torch.arange(column.width))
        return torch.cat([encoding.float() for encoding in encodings], 1)


class _TextInput(ProgramInput):
    dtype = torch.uint8
    shape = ("batch", "length")

    def _describe_values(self) -> dict[str, Any]:
        return {
            "kind": "text",
            "max_length": spaces.MAX_TEXT_BYTES,
            "instructions": "Pass each text's UTF-8 bytes, truncated to `max_length`, with zeros as end padding.",
        }

    def create_example(self, batch_size: int, generator: torch.Generator) -> Tensor:
        length = 3 * batch_size + 20
        letters = torch.randint(ord("a"), ord("z") + 1, (batch_size, length), generator=generator)
        lengths = torch.randint(5, length, (batch_size, 1), generator=generator)
        return (letters * (torch.arange(length) < lengths)).to(self.dtype)

    def convert_to_queries(self, x: Tensor) -> Any:
        return spaces.decode_texts(x)

    def _encode_values(self, x: Tensor) -> Tensor:
        is_valid = convert_size(x.shape[1]) <= spaces.MAX_TEXT_BYTES
        assert_async(is_valid, f"Truncate each text to {spaces.MAX_TEXT_BYTES} bytes.")
        return x.to(torch.int16)


def get_unit(schema: TableSchema, column: str) -> str:
    """Return the unit of the numbers in `column`, or an empty string if the table showed none."""
    column_format = schema.formats.get(column)
    return column_format.unit if isinstance(column_format, NumberFormat) else ""


def create_program_input(preprocessor: Preprocessor, schema: TableSchema) -> ProgramInput:
    """Return the program input that corresponds to a predictor's `preprocessor` and table `schema`.

    Raises:
        UsageError: If `preprocessor` uses the image decoding of storage format 1.
    """
    if isinstance(preprocessor, ImagePreprocessor):
        return _ImageInput(preprocessor)
    if isinstance(preprocessor, ArrayPreprocessor):
        return _ArrayInput(preprocessor, schema)
    if isinstance(preprocessor, TablePreprocessor):
        return _TableInput(preprocessor, schema)
    return _TextInput()
