"""Procedurally generated characters, which give image episodes without a download."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from einops import rearrange
from torch import Tensor

from tasksuite import data, spaces
from tasksuite.core.rng import Stream
from tasksuite.protocol import Spec
from tasksuite.sampling.handwriting_augmentation import mirror_and_warp
from tasksuite.sampling.pool_family import PoolFamily
from tasksuite.sampling.pools import Pool

CLASS_COUNTS = {"train": 1200, "val": 200, "test": 400}
DRAWINGS_PER_CLASS = 20
IMAGE_SIZE = 28
MAX_STROKE_COUNT = 4
DOTS_PER_STROKE = 40
DOT_RADIUS = 0.55  # pixels
_CLASSES_PER_BATCH = 25


@dataclass(frozen=True)
class Glyphs(PoolFamily):
    """Procedurally generated characters, 28 x 28, which need no download.

    A character is two to four cubic Bézier curves. Each of its 20 drawings perturbs their control points and applies
    a random affine transformation.
    """

    has_light_strokes = True

    @property
    def spec(self) -> Spec:
        return Spec(spaces.images(1, IMAGE_SIZE), spaces.Choice())

    def pool(self, split: str) -> Pool:
        return _load_pool(split)

    def augment_items(self, x: Tensor, stream: Stream) -> Tensor:
        return mirror_and_warp(x, stream)


@cache
def _load_pool(split: str) -> Pool:
    tensors, _ = data.load_cached_tensors(f"glyphs-{Glyphs.version}-{split}", partial(_render_split, split))
    names = [f"{split}-{index}" for index in range(CLASS_COUNTS[split])]
    return Pool(tensors["drawings"], torch.full((len(names),), DRAWINGS_PER_CLASS), names)


def _render_split(split: str) -> tuple[dict[str, Tensor], str]:
    batches = torch.arange(CLASS_COUNTS[split]).split(_CLASSES_PER_BATCH)
    drawings = [_render_characters(Stream.of(f"glyphs {split}", class_indices)) for class_indices in batches]
    return {"drawings": torch.cat(drawings)}, ""


def _sample_dot_positions(character: Stream) -> Tensor:
    """Return pixel coordinates along every stroke, of shape `character drawing (stroke dot) xy`."""
    drawing = character.fork("drawing").each(DRAWINGS_PER_CLASS)
    control_points = character.each(MAX_STROKE_COUNT).each(4).each(2).uniform(-0.9, 0.9)[:, None]
    control_points = control_points + 0.10 * drawing.each(MAX_STROKE_COUNT).each(4).each(2).normal()
    warp = torch.eye(2) + 0.13 * drawing.fork("warp").each(2).each(2).normal()
    shift = 0.10 * drawing.fork("shift").each(2).normal()

    t = torch.linspace(0, 1, DOTS_PER_STROKE, dtype=torch.float64)[:, None]
    bezier_basis = torch.cat([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], 1)
    dots = rearrange(bezier_basis @ control_points, "char drawing stroke dot xy -> char drawing (stroke dot) xy")
    return (dots @ warp + shift[:, :, None] + 1) * (IMAGE_SIZE - 1) / 2


def _render_characters(character: Stream) -> Tensor:
    """Return the uint8 drawings of each character, of shape `(character drawing) 1 height width`."""
    dots = _sample_dot_positions(character)
    # An isotropic Gaussian dot is the outer product of a column and a row, so one matrix product renders all dots.
    distance = ((dots[..., None] - torch.arange(IMAGE_SIZE)) / DOT_RADIUS).float().abs().clamp(max=6)
    x_profiles, y_profiles = torch.exp(-0.5 * distance**2).unbind(-2)
    stroke_counts = 2 + character.fork("strokes").below(MAX_STROKE_COUNT - 1)
    is_drawn = torch.arange(MAX_STROKE_COUNT).repeat_interleave(DOTS_PER_STROKE) < stroke_counts[:, None]
    # Weighting each dot by its arc length makes the intensity independent of the speed along the curve.
    (tangents,) = torch.gradient(dots.unflatten(2, (MAX_STROKE_COUNT, DOTS_PER_STROKE)), dim=3)
    arc_lengths = tangents.norm(dim=-1).flatten(2).float()
    intensity = (y_profiles * (1.3 * arc_lengths * is_drawn[:, None])[..., None]).mT @ x_profiles
    return (255 * intensity.tanh()).round().to(torch.uint8).reshape(-1, 1, IMAGE_SIZE, IMAGE_SIZE)
