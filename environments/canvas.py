"""A small 2-D drawing surface on Pillow, with which the simulators render frames without a display."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Point = Sequence[float] | np.ndarray
Color = tuple[int, ...]

WHITE = (255, 255, 255)
LIGHT_GRAY = (226, 229, 233)
GRAY = (150, 156, 165)
DARK_GRAY = (40, 44, 52)
# These three remain distinguishable under color blindness.
AGENT_COLOR = (0, 114, 178)
TASK_COLOR = (0, 158, 115)
ACTION_COLOR = (213, 94, 0)

FRAME_WIDTH = 320
FRAME_HEIGHT = 240
_TITLE_HEIGHT = 24
_MARGIN = 10
_SUPERSAMPLING = 3  # Pillow does not anti-alias shapes, so frames are drawn at this multiple and then reduced.


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12 * _SUPERSAMPLING)


def interpolate_from_white(color: Color, weight: float) -> Color:
    """Return the linear interpolation between white, at `weight` 0, and `color`, at `weight` 1."""
    return tuple(round(start + weight * (end - start)) for start, end in zip(WHITE, color, strict=True))


class Canvas:
    """One frame under construction. Points are in world coordinates, with y upwards. Widths and radii are in pixels.

    Args:
        title: The text above the drawing.
        low: The lower left corner of the visible region.
        high: The upper right corner of the visible region.
        equal_aspect: Whether both axes have the same scale. Otherwise the region fills the frame.

    Attributes:
        scale: The pixels per world unit along x and y.
    """

    def __init__(self, title: str, low: Point, high: Point, equal_aspect: bool = True) -> None:
        self._image = Image.new("RGB", (FRAME_WIDTH * _SUPERSAMPLING, FRAME_HEIGHT * _SUPERSAMPLING), WHITE)
        self._draw = ImageDraw.Draw(self._image)
        title_center = (FRAME_WIDTH * _SUPERSAMPLING / 2, (_TITLE_HEIGHT + 4) * _SUPERSAMPLING / 2)
        self._draw.text(title_center, title, DARK_GRAY, _load_font(), "mm")
        scale = (np.array([FRAME_WIDTH, FRAME_HEIGHT - _TITLE_HEIGHT]) - 2 * _MARGIN) / np.subtract(high, low)
        self.scale = np.full(2, scale.min()) if equal_aspect else scale
        self._center = np.add(low, high) / 2

    def _to_pixels(self, point: Point) -> tuple[float, float]:
        x, y = (point - self._center) * self.scale
        return (FRAME_WIDTH / 2 + x) * _SUPERSAMPLING, ((FRAME_HEIGHT + _TITLE_HEIGHT) / 2 - y) * _SUPERSAMPLING

    def draw_circle(self, center: Point, radius: float, color: Color) -> None:
        """Draw a filled circle."""
        x, y = self._to_pixels(center)
        scaled_radius = radius * _SUPERSAMPLING
        self._draw.ellipse((x - scaled_radius, y - scaled_radius, x + scaled_radius, y + scaled_radius), color)

    def draw_line(self, start: Point, end: Point, width: float, color: Color) -> None:
        """Draw a line segment with round caps."""
        self._draw.line((self._to_pixels(start), self._to_pixels(end)), color, round(width * _SUPERSAMPLING))
        for point in (start, end):
            self.draw_circle(point, width / 2 - 0.2, color)

    def draw_arrow(self, start: Point, end: Point, color: Color) -> None:
        """Draw an arrow with its head at `end`, or nothing if its length is 0."""
        pixel_offset = np.subtract(end, start) * self.scale
        pixel_length = np.hypot(*pixel_offset)
        if not pixel_length:
            return
        self.draw_line(start, end, 2, color)
        for slope in (-0.6, 0.6):
            head_offset = np.array([[-1, slope], [-slope, -1]]) @ pixel_offset * min(6 / pixel_length, 0.5)
            self.draw_line(end, end + head_offset / self.scale, 2, color)

    def draw_rectangle(self, corner: Point, opposite_corner: Point, color: Color) -> None:
        """Draw a filled, axis-aligned rectangle."""
        corners = np.sort([self._to_pixels(corner), self._to_pixels(opposite_corner)], 0)
        self._draw.rectangle(corners.flatten().tolist(), color)

    def draw_text(self, center: Point, text: str) -> None:
        """Draw `text` centered on `center`."""
        self._draw.text(self._to_pixels(center), text, DARK_GRAY, _load_font(), "mm")

    def to_array(self) -> np.ndarray:
        """Return the frame as uint8 of shape `height width 3`."""
        return np.array(self._image.reduce(_SUPERSAMPLING))
