"""Few-shot generation: given some images of one class, the learner predicts a distribution over further ones."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, Natural, as_dict, list_non_default_options
from tasksuite.protocol import (
    Family,
    Indices,
    Round,
    Spec,
    create_generation_round,
    get_base_family,
    get_capability,
    has_light_strokes,
)
from tasksuite.protocol.capabilities import PreprocessesImages
from tasksuite.protocol.pixels import Pixels
from tasksuite.spaces import NO_INPUT
from tasksuite.wrappers.base import FamilyWrapper
from tasksuite.wrappers.inputs import InputWrapper
from tasksuite.wrappers.requirements import has_balanced_classes, has_unit_images

DEFAULT_MAX_SIDE = 32  # Without `family.image`, larger images are resized to this square.
DEFAULT_PHOTO_LEVELS = 16  # Without `family.levels`, drawings have 2 levels, and other images this many.

_WAYS_ERROR = "A generation episode has one class, so it takes no ways. Vary the shots instead."


@dataclass(frozen=True, kw_only=True)
class GenerationWrapper(FamilyWrapper):
    """Samples one-way episodes of an image family, and uses their quantized images as targets without inputs."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        generate: bool = False
        """For classes of images, whether the task is few-shot generation: modelling the images of one class instead of
        classifying them."""
        judge: str | None = "auto"
        """The run, or the learner that needs no training, that classifies generated samples to score whether they
        belong to their class. `auto` is a `protonet` that is trained once on the family's training classes and cached.
        `none` omits those scores."""

        def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
            if self.generate:
                yield Unused("ways", reason="an episode of generation has one class")
            else:
                yield Unused("judge", reason="it judges generated samples, and family.generate is false")
            if not usage.judges_samples:
                yield Unused("judge", reason="samples are judged only by a study, and by eval with --all-metrics")

    max_ways = None
    max_batch_size = 8

    options: Options

    def __post_init__(self) -> None:
        super().__post_init__()
        if "ways" in list_non_default_options(get_base_family(self)):
            raise UsageError(_WAYS_ERROR)

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        is_supported = has_unit_images(family.spec) and has_balanced_classes(family)
        return None if is_supported else "classes of images, with equal shots and queries"

    @classmethod
    def is_compatible(cls, option_name: str) -> bool:
        """Return whether the wrapper option `option_name` can be combined with generation."""
        return option_name in as_dict(cls.Options()) | as_dict(InputWrapper.Options())

    @classmethod
    def validate_combination(cls, option_names: Collection[str]) -> None:
        for name in option_names:
            if not cls.is_compatible(name):
                raise UsageError(
                    f"family.{name} is for classification, and cannot be combined with family.generate. "
                    "Remove one of them."
                )

    @classmethod
    def is_enabled(cls, options: Options) -> bool:
        return options.generate

    @cached_property
    def classification_family(self) -> InputWrapper:
        """The classification family whose inputs are exactly the images that are the targets here."""
        base_family = get_base_family(self)
        input_wrapper = get_capability(self.base, InputWrapper)
        options = InputWrapper.Options() if input_wrapper is None else input_wrapper.options
        channel_count, *sides = base_family.spec.inputs.shape or ()
        if options.image is None and max(sides) > DEFAULT_MAX_SIDE:
            options = replace(options, image=f"{channel_count}x{DEFAULT_MAX_SIDE}x{DEFAULT_MAX_SIDE}")
        if options.levels is None:
            options = replace(options, levels=2 if has_light_strokes(base_family) else DEFAULT_PHOTO_LEVELS)
        return InputWrapper(base=base_family, options=options)

    @cached_property
    def one_way_family(self) -> Family:
        """`classification_family` with one class per episode."""
        return self.classification_family.with_size(ways=1)

    @cached_property
    def pixels(self) -> Pixels:
        """The target space."""
        family = self.classification_family
        return Pixels(family.spec.inputs.shape or (), family.options.levels or 0)

    def get_source(self, split: str) -> Family:
        """Return the family whose episodes are transformed: the wrapped one, with one class per episode."""
        return self.one_way_family

    @property
    def spec(self) -> Spec:
        return Spec(NO_INPUT, self.pixels)

    @property
    def size(self) -> tuple[int | None, int | None]:
        return None, self.shots

    def with_size(self, ways: Count | None = None, shots: Natural | None = None) -> Self:
        if ways is not None:
            raise UsageError(_WAYS_ERROR)
        return super().with_size(None, shots)

    def ceiling(self, split: str, indices: Indices) -> None:
        """Return None, because a ceiling of `base` is an accuracy and the main metric here is `nll`."""

    def convert_to_targets(self, x: Tensor) -> Tensor:
        """Preprocess and quantize a user's resized images, of shape `item channel height width`."""
        preprocessor = get_capability(self.base, PreprocessesImages)
        return self.pixels.quantize(x if preprocessor is None else preprocessor.preprocess_images(x))

    def episodes(self, split: str, indices: Indices) -> Round:
        episode = self.one_way_family.episodes(split, indices)
        assert isinstance(episode, Round), "`find_missing_requirement` accepts only classification families."
        return create_generation_round(self.pixels.quantize(episode.support.x), self.pixels.quantize(episode.query.x))
