"""Weighted mixtures of families. A single family is a mixture of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.options import Positive, parse_list, replace_options
from tasksuite.protocol import Family, Spec, get_capability
from tasksuite.protocol.pixels import Pixels
from tasksuite.runs import factory
from tasksuite.wrappers.chain import accepts_option, get_family_options, list_overridden_options
from tasksuite.wrappers.generation import GenerationWrapper
from tasksuite.wrappers.options import find_missing_requirement


@dataclass(frozen=True)
class Mixture:
    """The families on which one model is trained or evaluated. `build_mixture` creates and validates one.

    With several members, the option key `LABEL.KEY` addresses one member and `KEY` addresses all of them. A mixture
    of one has exactly the option keys of its family.
    """

    members: tuple[Family, ...]
    """The families, in the order of the mixture's name."""
    weights: Annotated[tuple[Positive, ...], BeforeValidator(parse_list)]
    """The relative weight of each member's normalized gradient in training."""

    @classmethod
    def from_families(cls, *families: Family) -> Self:
        """Return the mixture of `families` with equal weights."""
        return cls(families, (1.0,) * len(families))

    @cached_property
    def families(self) -> dict[str, Family]:
        """The members by label, such as `bandit` in the option key `family.bandit.ways`."""
        return {factory.get_family_label(family): family for family in self.members}

    @property
    def is_mixed(self) -> bool:
        """Whether there is more than one member."""
        return len(self.members) > 1

    @property
    def name(self) -> str:
        """The members' names joined by `+`, as a run's record stores them."""
        return "+".join(map(factory.get_family_name, self.members))

    @property
    def version(self) -> int:
        """A number that increases with any member's version. For a mixture of one, it is that family's version."""
        return 1 + sum(family.version - 1 for family in self.members)

    def unwrap(self) -> Family | Self:
        """Return the only member, or the mixture itself if it has several. `Run.family` shows users this value."""
        return self if self.is_mixed else self.members[0]

    def accepts_option(self, key: str) -> bool:
        """Return whether `family.<key>` is an option of the mixture or of a member that `key` addresses."""
        if not self.is_mixed:
            return accepts_option(self.members[0], key)
        if key == "weights":
            return True
        label, _, option_name = key.rpartition(".")
        return any(accepts_option(family, option_name) for family in self.select_members(label))

    def select_members(self, label: str) -> list[Family]:
        """Return the member families that an option key's prefix `label` addresses.

        An empty `label` addresses all members. Otherwise the result has the member with that display name, if any.
        """
        return [family for member_label, family in self.families.items() if label in ("", member_label)]

    def get_options(self) -> dict[str, Any]:
        """Return the options from which `build_mixture(self.name, **options)` rebuilds the mixture."""
        member_options = self.merge_member_options([get_family_options(family) for family in self.members])
        return {"weights": self.weights} | member_options if self.is_mixed else member_options

    def get_non_default_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, except `path`, which the name already gives."""
        member_options = []
        for family in self.members:
            options = get_family_options(family)
            member_options.append({key: options[key] for key in list_overridden_options(family) if key != "path"})
        weight_options = {} if set(self.weights) == {1} else {"weights": self.weights}
        return weight_options | self.merge_member_options(member_options)

    def select_member_options(self, options: Mapping[str, Any], label: str) -> dict[str, Any]:
        """Return the `options` that address the member `label`, with that label removed from their keys."""
        return select_member_options(options, label) if self.is_mixed else dict(options)

    def merge_member_options(self, member_options: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Merge one mapping per member into one mapping. This is the inverse of `select_member_options`."""
        if not self.is_mixed:
            return dict(member_options[0])
        return {
            f"{label}.{key}": value
            for label, options in zip(self.families, member_options, strict=True)
            for key, value in options.items()
        }

    def validate_member_keys(self, options: Mapping[str, Any], group: str) -> None:
        """Check that every key of the form `LABEL.KEY` names a member. A mixture of one has no labels to check.

        Args:
            options: The options of one group, without the group's prefix.
            group: The group's name, for the error message.

        Raises:
            UsageError: If a label is unknown.
        """
        if not self.is_mixed:
            return
        for key in options:
            label, separator, _ = key.rpartition(".")
            if separator and label not in self.families:
                raise create_unknown_name_error(f"member of the mixture, in {group}.{key}:", label, self.families)


def select_member_options(options: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return the options of the mixture member `label`: each plain `KEY`, overridden by any `label.KEY`."""
    prefix = f"{label}."
    common_options = {key: value for key, value in options.items() if "." not in key}
    labelled_options = {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}
    return common_options | labelled_options


def build_mixture(source: Any, /, **options: Any) -> Mixture:
    """Build a mixture of one or more families.

    Args:
        source: Anything that `tasksuite.family` takes, several names joined by `+`, or a `Mixture`.
        **options: Family options. With several members they include `weights` and keys of the form `LABEL.KEY`.

    Returns:
        The mixture. The images of all members have the size and channels of the first member that has images.

    Raises:
        UsageError: If a family or an option is unknown or invalid, or two members have the same label.
    """
    # Users pass `Run.family` back in, so this entry point receives mixtures as well as families and names.
    if isinstance(source, Mixture):
        return _apply_options(source, options)
    names = registry.split_mixture_name(source) if isinstance(source, str) else []
    if len(names) > 1:
        return _apply_options(Mixture.from_families(*map(factory.build_family, names)), options)
    return Mixture.from_families(factory.build_family(source, **options))


def _apply_options(mixture: Mixture, options: dict[str, Any]) -> Mixture:
    """Return `mixture` rebuilt with the family `options`, each applied to the members that it addresses."""
    if not mixture.is_mixed:
        return Mixture.from_families(factory.build_family(mixture.members[0], **options))
    member_count = len(mixture.members)
    if len(mixture.families) < member_count:
        raise UsageError(
            f"A mixture names each family once, and a path by its last component; got {mixture.name}. Rename one "
            "path, or give a family a larger weight with family.weights."
        )
    weights = replace_options(mixture, {"weights": options.pop("weights", mixture.weights)}, "family").weights
    if len(weights) != member_count:
        raise UsageError(f"family.weights needs {member_count} numbers, one per family; got {len(weights)}.")
    mixture.validate_member_keys(options, "family")
    members: list[Family] = []
    for label, family in mixture.families.items():
        # An unlabelled option goes to the members that accept it. If none does, the first member raises the error.
        applicable_options = {
            key: value
            for key, value in options.items()
            if "." in key or accepts_option(family, key) or not mixture.accepts_option(key)
        }
        member = factory.build_family(family, **select_member_options(applicable_options, label))
        members.append(convert_images(member, [previous_member.spec for previous_member in members]))
    return Mixture(tuple(members), weights)


def convert_images(family: Family, specs: Sequence[Spec]) -> Family:
    """Convert the images of `family` to the size and channels of the first of `specs` that has images.

    A family that generates images is converted to the first image target space, including its number of levels.
    A family without images is returned unchanged.
    """
    pixel_space = next((spec.targets for spec in specs if isinstance(spec.targets, Pixels)), None)
    generation = get_capability(family, GenerationWrapper)
    if pixel_space and generation is not None and generation.pixels != pixel_space:
        return factory.build_family(family, image=_format_shape(pixel_space.shape), levels=pixel_space.levels)
    input_shapes = (spec.inputs.shape or () for spec in specs)
    image_shape = next((shape for shape in input_shapes if len(shape) == 3 and shape[0] in (1, 3)), None)
    if image_shape is None or find_missing_requirement("image", family) or family.spec.inputs.shape == image_shape:
        return family
    return factory.build_family(family, image=_format_shape(image_shape))


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
