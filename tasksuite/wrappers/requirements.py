"""Properties of a family that wrappers require."""

from gymnasium.spaces import Box

from tasksuite.protocol import Family, Spec, get_capability
from tasksuite.protocol.targets import Outline
from tasksuite.sampling.dirichlet import Dirichlet
from tasksuite.sampling.pool_family import ClassPoolBacked, PoolFamily
from tasksuite.sampling.samplers import Even, Uneven
from tasksuite.spaces import Choice, is_image

BALANCED_CLASSES = "classes with equal shots and queries (no family.shot_ratio, family.query_ratio or family.sampler)"


def has_numeric_inputs(spec: Spec) -> bool:
    """Return whether the input space is a floating-point `Box`, and not text, tokens, grids or discrete states."""
    return isinstance(spec.inputs, Box) and spec.inputs.dtype.kind == "f"


def has_unit_images(spec: Spec) -> bool:
    """Return whether the inputs are images with values from 0 to 1."""
    return is_image(spec.inputs) and has_numeric_inputs(spec) and get_input_bounds(spec) == (0, 1)


def can_warp_images(spec: Spec) -> bool:
    """Return whether the inputs are images, and the targets are not masks that a warp would misalign."""
    return is_image(spec.inputs) and has_numeric_inputs(spec) and not isinstance(spec.targets, Outline)


def can_convert_images(spec: Spec) -> bool:
    """Return whether the inputs are greyscale or RGB images that can be resized."""
    return can_warp_images(spec) and (spec.inputs.shape or (0,))[0] in (1, 3)


def has_balanced_classes(family: Family) -> bool:
    """Return whether the family is a classification family in which all classes have the same shots and queries."""
    spec = family.spec
    if spec.feedback != "labels" or not isinstance(spec.targets, Choice) or not family.size[0]:
        return False
    pool_family = get_capability(family, ClassPoolBacked)
    if pool_family is None:
        return True
    sampler = pool_family.dealing()
    if isinstance(pool_family, PoolFamily) and pool_family.sampler != "fixed":
        return isinstance(sampler, Even)
    return not isinstance(sampler, Uneven | Dirichlet)


def get_input_bounds(spec: Spec) -> tuple[float, float]:
    """Return the minimum and maximum value of an input space that is a `Box`."""
    space = spec.inputs
    assert isinstance(space, Box)
    return float(space.low.min()), float(space.high.max())
