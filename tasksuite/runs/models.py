"""The model of a mixture: one learner, or several learners that share their weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tasksuite.core.errors import UsageError
from tasksuite.nn.backbone import find_backbones
from tasksuite.options import as_dict
from tasksuite.protocol import Family, Spec
from tasksuite.protocol.learner_capabilities import get_adapters
from tasksuite.runs import factory
from tasksuite.runs.factory import AnyLearner, LearnerArgument, get_spaces
from tasksuite.runs.mixture import Mixture

_BACKBONE_OPTIONS = ("backbone", "finetune")


class SharedLearner(nn.Module):
    """One learner per distinct set of spaces, with all weights tied except the adapters that their class declares.

    Learners are selected by spaces and never by family, so two families with equal spaces use the same learner.

    Args:
        learners: Instances of one class, for distinct spaces. Each takes its tied modules from the previous ones.

    Raises:
        UsageError: If a tied module has different shapes in two learners.
    """

    def __init__(self, learners: Sequence[AnyLearner]) -> None:
        super().__init__()
        self.learners = tuple(learners)
        for index, learner in enumerate(learners):
            for previous_learner in reversed(learners[:index]):
                _tie_weights(learner, previous_learner)
        self.views = nn.ModuleList(learners)  # It registers the learners. Its name is part of the state-dict keys.

    def get_learner(self, spec: Spec) -> AnyLearner:
        """Return the learner for the spaces of `spec`."""
        return next(learner for learner in self.learners if get_spaces(learner.spec) == get_spaces(spec))


Model = AnyLearner | SharedLearner


def _tie_weights(learner: AnyLearner, source: AnyLearner) -> None:
    """Make `learner` use the modules, parameters and buffers of `source`, except the adapters of differing spaces."""
    adapters = get_adapters(learner)
    untied_names: list[str] = []
    if learner.spec.inputs != source.spec.inputs:
        untied_names += adapters.inputs
    if learner.spec.targets != source.spec.targets or learner.spec.feedback != source.spec.feedback:
        untied_names += adapters.outputs
    components: list[tuple[str, nn.Module | Tensor]] = [
        *source.named_children(),
        *source.named_parameters(recurse=False),
        *source.named_buffers(recurse=False),
    ]
    for name, component in components:
        if name in untied_names:
            continue
        replaced_component = getattr(learner, name)
        if replaced_component is None or _list_shapes(replaced_component) != _list_shapes(component):
            raise UsageError(
                f"A mixture shares the learner's `{name}`, but its shapes differ between the families. Give every "
                "family the same options for it."
            )
        setattr(learner, name, component)


def _list_shapes(component: nn.Module | Tensor) -> list[tuple[int, ...]]:
    tensors = component.state_dict().values() if isinstance(component, nn.Module) else [component]
    return [tensor.shape for tensor in tensors]


def get_incompatibility(mixture: Mixture, learner: LearnerArgument) -> str | None:
    """Return why `learner` cannot be trained on `mixture`, as a phrase that follows "it", or `None` if it can."""
    return factory.find_incompatibility(mixture.members, learner)


def validate_compatibility(mixture: Mixture, learner: LearnerArgument) -> None:
    """Check that one model of `learner` can run on every member of `mixture`.

    Raises:
        UsageError: With the reason, and the registered learners that can.
    """
    factory.validate_learner_support(mixture.members, learner)


def list_tied_options(keys: Iterable[str], spec: Spec, other_spec: Spec) -> list[str]:
    """Return the learner options among `keys` that must be equal for two families of a mixture.

    With equal spaces the families share a learner, so all must be. With only equal inputs, they share the backbone.
    """
    if get_spaces(spec) == get_spaces(other_spec):
        return list(keys)
    return [key for key in keys if key in _BACKBONE_OPTIONS and spec.inputs == other_spec.inputs]


def _validate_tied_options(learner: AnyLearner, other_learner: AnyLearner, label: str) -> None:
    """Raise a UsageError if two learners of a mixture differ in an option that their shared weights depend on."""
    options = as_dict(learner.options)
    other_options = as_dict(other_learner.options)
    for key in list_tied_options(options, learner.spec, other_learner.spec):
        if options[key] != other_options[key]:
            raise UsageError(
                f"{label} shares its learner with another family, so learner.{key} must be the same; got "
                f"{options[key]} and {other_options[key]}."
            )


def build_model(learner: LearnerArgument, mixture: Mixture, options: Mapping[str, Any], seed: int = 0) -> Model:
    """Build the untrained model of a mixture.

    Args:
        learner: The learner to instantiate.
        mixture: The families that the model will run on.
        options: Learner options, without the prefix `learner.`. `LABEL.KEY` addresses one member of several.
        seed: The seed of the initial weights.

    Returns:
        The learner itself for a mixture of one, and otherwise a `SharedLearner`.

    Raises:
        UsageError: If the learner cannot run on the mixture, an option is invalid, or tied options differ.
    """
    resolved_learner = factory.resolve_learner(learner)
    mixture.validate_member_keys(options, "learner")
    validate_compatibility(mixture, resolved_learner)
    learners: list[AnyLearner] = []
    for label, family in mixture.families.items():
        member_options = mixture.select_member_options(options, label)
        member_learner = factory.build_learner(resolved_learner, family, member_options, seed + len(learners))
        for previous_learner in learners:
            _validate_tied_options(member_learner, previous_learner, label)
        if all(get_spaces(previous_learner.spec) != get_spaces(member_learner.spec) for previous_learner in learners):
            learners.append(member_learner)
    return SharedLearner(learners) if mixture.is_mixed else learners[0]


def get_learner(model: Model, family: Family) -> AnyLearner:
    """Return the learner of `model` that runs on `family`."""
    return model.get_learner(family.spec) if isinstance(model, SharedLearner) else model


def list_learners(model: Model) -> list[AnyLearner]:
    """Return the learners of `model`: one for each distinct set of spaces."""
    return list(model.learners) if isinstance(model, SharedLearner) else [model]


def list_shared_parameters(model: Model) -> list[nn.Parameter]:
    """Return the parameters that every learner of `model` uses, and that every family therefore trains."""
    parameter_sets = [set(learner.parameters()) for learner in list_learners(model)]
    return [parameter for parameter in model.parameters() if all(parameter in others for others in parameter_sets)]


def get_learner_options(model: Model, mixture: Mixture) -> dict[str, Any]:
    """Return the options from which `build_model` rebuilds `model` for `mixture`."""
    return mixture.merge_member_options([as_dict(get_learner(model, family).options) for family in mixture.members])


def _find_first_backbone(learner: AnyLearner) -> nn.Module | None:
    backbones = find_backbones(learner)
    return backbones[0].network if backbones else None


def get_backbone(model: Model, owner_description: str) -> nn.Module:
    """Return the network that embeds the inputs of every learner in `model`.

    Args:
        model: The model to search.
        owner_description: How the error message refers to `model`, such as the path of its run.

    Raises:
        UsageError: If `model` has no backbone, or its learners have different ones.
    """
    backbone, *other_backbones = {_find_first_backbone(learner) for learner in list_learners(model)}
    if other_backbones or backbone is None:
        count = "several" if other_backbones else "none"
        raise UsageError(
            f"train.start needs one backbone on each side, and {owner_description} has {count}. The source run and "
            "the new learner must each have exactly one network that embeds the inputs."
        )
    return backbone


def freeze_backbone(model: Model) -> None:
    """Fix the weights and normalization statistics of the backbone, in meta-training and in adaptation.

    Raises:
        UsageError: If `model` does not have exactly one backbone.
    """
    backbone = get_backbone(model, "this learner").requires_grad_(False).eval()
    backbone.register_forward_pre_hook(_force_eval_mode)


def _force_eval_mode(network: nn.Module, inputs: object) -> None:
    """Set evaluation mode before each forward pass, which undoes a call of `train()` on a parent module."""
    network.eval()
