"""Few-shot segmentation from annotated points or dense masks."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BeforeValidator, Field
from torch import Tensor

import tasksuite as ts
from tasksuite import reading, samplers, spaces
from tasksuite.applied import masks
from tasksuite.applied.scenes import render_scenes, sample_target_classes
from tasksuite.options import Count, list_non_default_options, parse_list

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

_FOREGROUND_COLOUR = "#00e5a0"
_BACKGROUND_COLOUR = "#ff5c33"
_TRUE_MASK_COLOUR = "white"
_PREDICTION_COLOUR = "#ffd400"
_MAX_PLOTTED_IMAGES = 6  # in a row


def sample_annotations(mask: Tensor, point_count: int | None, stream: ts.Stream) -> Tensor:
    """Sample the points that annotate a support image.

    Args:
        mask: Boolean masks of the object, of shape `... height width`.
        point_count: The number of foreground points and of background points, drawn with replacement. None keeps
            every pixel.
        stream: The random stream of each mask, of shape `...`.

    Returns:
        Boolean masks of the annotated foreground and background pixels, of shape `... 2 height width`.
    """
    regions = ts.Outline.from_mask(mask)
    if point_count is None:
        return regions
    cumulative_counts = regions.flatten(-2).cumsum(-1)
    ranks = stream.each(2).each(point_count).below(cumulative_counts[..., -1:])
    pixel_indices = torch.searchsorted(cumulative_counts, ranks, right=True).clamp(max=cumulative_counts.shape[-1] - 1)
    is_selected = torch.zeros_like(cumulative_counts, dtype=torch.bool).scatter_(-1, pixel_indices, True)
    return regions & is_selected.view_as(regions)  # An empty region gets no point.


@dataclass(frozen=True)
class PointSampler(samplers.Valued):
    """Samples images with their masks, and reduces the support's masks to `point_count` points per region."""

    point_count: int | None

    def sample_episodes(self, pool: ts.Pool, task: ts.Stream, data: ts.Stream) -> ts.Round:
        """Sample images with masks, and replace each support mask with a few annotated points."""
        support, query, key = super().sample_episodes(pool, task, data)
        y = sample_annotations(support.y, self.point_count, ts.Stream.of("points", data.keys[:, None] ^ support.x))
        return ts.Round(support._replace(y=y), query, key._replace(y=ts.Outline.from_mask(key.y)))


@dataclass(frozen=True)
class Segmentation(ts.Pooled, reading.Splits):
    """Segments an object in a new image, from a few points or masks. By default, on Cluttered Omniglot.

    As in Michaelis et al. 2018, a task is one drawing, which has a new rotation, shear and colour in each scene, and
    in a query also a new scale. Departure: the support images are cluttered scenes too.
    """

    queries: Count = 1
    """The number of query images in an episode."""
    points: Count | None = 5
    """The number of random foreground points in each support image, and of background points. With `none`, the
    support has dense masks."""
    side: Annotated[int, Field(ge=16, le=1024)] = 96
    """The image size in pixels. Your images are resized to this square, at which `iou` is measured."""
    characters: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of characters in a scene, including the one to segment."""
    same_drawing: bool = True
    """Whether all scenes of a task show the same drawing. Otherwise each has any of the character's drawings."""
    objects: Literal["omniglot", "glyphs"] = "omniglot"
    """The source of the characters. `glyphs` needs no download."""
    data: reading.Location | None = None
    """Your images and masks, instead of scenes: a directory or zip of `CLASS/N.jpg` and `CLASS/N.png`."""
    value_range: Annotated[tuple[float, float], BeforeValidator(parse_list)] | None = None
    """The values of images with more than 8 bits that are scaled to 0 and 1, as `LOW,HIGH`. By default, it is fitted
    on the training images, or else on the support."""
    background: Annotated[int, Field(ge=0, le=255)] | None = None
    """The grey level behind transparent pixels. By default, it is fitted as `value_range` is."""

    def __post_init__(self) -> None:
        unused_names = ("characters", "same_drawing", "objects") if self.data else ("val", "test", "fold")
        for name in list_non_default_options(self):
            if name in unused_names:
                raise ts.UsageError(f"family.{name} has no effect {'with' if self.data else 'without'} family.data.")

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with `options` applied.

        If they change `data`, an unset `value_range` and `background` are fitted on the new training images, so that a
        run stores them.
        """
        family = super().with_options(options)
        reader = family.image_reader
        if family.data not in (None, self.data):
            with suppress(ts.UsageError):  # A run loads without its data, and `pool` reports what is wrong with them.
                reader = reader.fit(family._list_training_images())
        return replace(family, value_range=reader.value_range, background=reader.background)

    def _list_training_images(self) -> list[reading.File]:
        pairs_by_class = _index_classes(str(self.data), self._data_signature)
        try:
            class_names = self.select_names("train", pairs_by_class)
        except ts.UsageError:  # Every class is for validation or testing.
            class_names = tuple(pairs_by_class)
        return [pair.image for name in class_names for pair in pairs_by_class[name]]

    @property
    def image_reader(self) -> ts.ImageReader:
        """The reader of the user's images, in training and in prediction."""
        return ts.ImageReader(self.side, self.value_range, self.background)

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.images(3, self.side), ts.Outline(self.side, self.side))

    @property
    def has_pool_episodes(self) -> bool:
        """Whether episodes consist of the pool's own items. Rendered scenes do not: their pool holds drawings."""
        return self.data is not None

    @property
    def dataset_id(self) -> object:
        """A value that identifies the data set: the path of the user's images, or the family of the characters."""
        return self.data or self.objects

    @cached_property
    def _data_signature(self) -> str:
        return reading.compute_path_signature(self.data or "")

    def pool(self, split: str) -> ts.Pool:
        """Return the user's images with their masks, or else the drawings from which scenes are rendered."""
        if self.data is None:
            return _load_character_pool(self.objects, split)
        class_names = self.select_names(split, _index_classes(self.data, self._data_signature))
        return _build_image_pool(self.data, self._data_signature, class_names, self.image_reader)

    def dealing(self) -> samplers.Sampler:
        """Return the episode sampler for the user's images.

        It draws `shots` support images and `queries` query images of one class, and reduces each support mask to
        `points` foreground and background points.
        """
        return PointSampler(samplers.Even(1, self.shots, self.queries), self.points)

    def validate_split(self, split: str) -> dict[str, int]:
        """Validate `split`. Class sizes are checked only for the user's images, since scenes are rendered."""
        return super().validate_split(split) if self.data else ts.Family.validate_split(self, split)

    def episodes(self, split: str, indices: Any) -> ts.Round:
        if self.data:
            return super().episodes(split, indices)
        task, data = self.streams(split, indices)
        query_count = self.queries
        scene = data.each(query_count + self.shots)  # The queries come first, so that more shots do not change them.
        pool = self.pool(split).to(task.keys.device)
        is_query = torch.arange(query_count + self.shots, device=task.keys.device) < query_count
        x, mask = render_scenes(pool, task, scene, is_query, self.characters, self.side, self.same_drawing)
        point_stream = ts.Stream(scene.fork("points").keys[:, query_count:])
        support_y = sample_annotations(mask[:, query_count:], self.points, point_stream)
        query_y = ts.Outline.from_mask(mask[:, :query_count])
        return ts.Round.labelled(x[:, query_count:], support_y, x[:, :query_count], query_y)

    def get_sampling_units(self, split: str, indices: Any) -> Tensor | None:
        """Return the class of each episode. Episodes of one class are correlated in a confidence interval."""
        if self.data:
            return super().get_sampling_units(split, indices)
        task, _ = self.streams(split, indices)
        return sample_target_classes(self.pool(split), task)

    def read(self, source: Any, answered: bool) -> ts.Given:
        """Read images, with their masks or a `points` table if `answered`."""
        return masks.read_examples(source, answered, self.image_reader)

    def answers(self, prediction: ts.Prediction, queries: ts.Given) -> list[ts.Answer]:
        """Return each query's mask at its original size, as an image and in COCO's run-length encoding."""
        answers = []
        predicted_masks = prediction.point()[0, :, 0]
        for name, image_size, predicted_mask in zip(queries.names, queries.details, predicted_masks, strict=True):
            resized = Image.fromarray(predicted_mask.float().numpy()).resize(image_size, Image.Resampling.BILINEAR)
            mask = np.asarray(resized) > 0.5
            image = Image.fromarray(np.uint8(255) * mask)
            summary = f"{mask.mean():.1%} of its pixels"
            answers.append(ts.Answer(name, _encode_run_lengths(mask), summary=summary, image=image))
        return answers

    def paint(self, figure: FigureBase, view: ts.Shown) -> bool:
        """Draw the support with its annotations, and the queries with their true and predicted masks."""
        support, query, key = view.episode
        support_images = support.x[0, :_MAX_PLOTTED_IMAGES]
        query_images = query.x[0, :_MAX_PLOTTED_IMAGES]
        column_count = max(len(support_images), len(query_images))
        panels = figure.subplots(2, column_count) if column_count > 1 else figure.subplots(1, 2)[:, None]
        for axes in panels.flat:
            axes.set_axis_off()
        extent = -0.5, self.side - 0.5, self.side - 0.5, -0.5
        for row_axes, images in zip(panels, (support_images, query_images), strict=True):
            for axes, image in zip(row_axes, images, strict=False):
                axes.imshow(image.expand(3, -1, -1).movedim(0, -1).clamp(0, 1).numpy(), extent=extent)
        for axes, (foreground, background) in zip(panels[0], support.y[0], strict=False):
            if self.points is None:
                axes.contour(foreground.float(), [0.5], colors=_FOREGROUND_COLOUR, linewidths=1)
                continue
            for points, colour, marker in (
                (foreground, _FOREGROUND_COLOUR, "o"),
                (background, _BACKGROUND_COLOUR, "X"),
            ):
                rows, columns = points.nonzero().T
                axes.scatter(columns, rows, s=22, color=colour, marker=marker, edgecolors="white", lw=0.5)
        for axes, mask in zip(panels[1], key.y[0, :, 0], strict=False):
            axes.contour(mask.float(), [0.5], colors=_TRUE_MASK_COLOUR, linewidths=0.8)
        query_title = "query: the object is outlined"
        if view.prediction is not None:
            query_title += ", and the prediction is yellow"
            for axes, mask in zip(panels[1], view.prediction.point()[0, :, 0], strict=False):
                axes.contourf(mask.float(), [0.5, 1.5], colors=_PREDICTION_COLOUR, alpha=0.65)
        panels[0, 0].set_title("support", loc="left", fontsize="small")
        panels[1, 0].set_title(query_title, loc="left", fontsize="small", wrap=True)
        return True


def _encode_run_lengths(mask: np.ndarray) -> dict[str, list[int]]:
    """Return COCO's uncompressed encoding: the lengths of alternating runs in column order, starting with False."""
    run_ends = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False, append=not mask[-1, -1]))
    return {"size": list(mask.shape), "counts": np.diff(run_ends, prepend=0).tolist()}


@lru_cache(maxsize=3)
def _load_character_pool(family_name: str, split: str) -> ts.Pool:
    """Return the character images of `split` from which scenes are drawn. Omniglot has Lake's split, unrotated."""
    options = {"partition": "lake", "rotations": False} if family_name == "omniglot" else {}
    family: Any = ts.family(family_name, **options)
    return family.pool(split)


@lru_cache(maxsize=4)
def _index_classes(path: str, signature: str) -> dict[str, list[masks.ImageMaskPair]]:
    """Return the images and masks in each class directory. `signature` only invalidates the cache."""
    pairs_by_class = defaultdict(list)
    for pair in masks.match_images_to_masks(reading.collect_files(path)):
        if pair.task:
            pairs_by_class[pair.task].append(pair)
    if not pairs_by_class:
        raise ts.UsageError(
            f"{path} has no class directories with images. Arrange them as CLASS/N.jpg and CLASS/N.png."
        )
    return dict(pairs_by_class)


@lru_cache(maxsize=4)
def _build_image_pool(path: str, signature: str, class_names: tuple[str, ...], reader: ts.ImageReader) -> ts.Pool:
    """Return a pool of images, without duplicates within a class, whose masks are in the tag `values`."""
    class_images = []
    class_masks = []
    for name in class_names:
        pairs = _index_classes(path, signature)[name]
        x, image_sizes, _ = reader.read([pair.image for pair in pairs])
        image_bytes = x.flatten(1).numpy().view(f"V{x[0].nbytes}")
        distinct_indices = np.sort(np.unique(image_bytes, return_index=True)[1])
        class_images.append(x[distinct_indices])
        class_masks.append(masks.read_masks(pairs, image_sizes, reader.side)[distinct_indices])
    class_sizes = torch.tensor(list(map(len, class_images)))
    return ts.Pool(torch.cat(class_images), class_sizes, class_names, tags={"values": torch.cat(class_masks)})
