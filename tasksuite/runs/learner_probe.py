"""Probes a user's learner or backbone: tests it once on small inputs, before training, evaluation or prediction."""

import warnings
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tasksuite.core.errors import UsageError
from tasksuite.core.user_methods import list_user_methods
from tasksuite.nn.backbone_profile import BackboneProfile, get_profiles
from tasksuite.nn.global_generators import fork_generators
from tasksuite.nn.layer_trace import describe_layer
from tasksuite.nn.module_state import isolate_state
from tasksuite.nn.probe_setup import create_probe_copy
from tasksuite.nn.second_derivatives import find_missing_second_derivative
from tasksuite.protocol import Family, Learner
from tasksuite.protocol.learner_capabilities import describe_transductive_setting, get_picker
from tasksuite.runs.method_probe import probe_user_methods

# A cache of the (training, second_order) settings that each learner has passed. A copy of a learner is probed again.
_passed_settings = WeakKeyDictionary[Learner[Any], set[tuple[bool, bool]]]()


def probe_learner(learner: Learner[Any], family: Family, training: bool = False, second_order: bool = False) -> None:
    """Repair or refuse the user's code in a learner. A learner with only built-in code is not probed.

    It runs a copy, so the learner's weights and buffers and the global generators stay unchanged.

    Args:
        learner: The learner.
        family: A family that it runs on. Its episodes are read only if synthetic ones do not suit the learner.
        training: Whether the learner will be trained, as well as evaluated.
        second_order: Whether the training algorithm differentiates the learner twice, as TRPO does.

    Raises:
        UsageError: With the defective layer or method, and the fix.
    """
    profiles = get_profiles(learner)
    has_user_methods = bool(list_user_methods(type(learner)))
    passed_settings = _passed_settings.get(learner, set())
    if not (profiles or has_user_methods) or (training, second_order) in passed_settings:
        return
    with warnings.catch_warnings(action="ignore"), fork_generators(2):
        for backbone, profile in profiles.items():
            _validate_evaluation(learner, profile)
            if training:
                _validate_training(learner, backbone, profile, second_order)
        if has_user_methods and not learner.privileged:
            probe_user_methods(learner, family, training, is_first_probe=not passed_settings)
    learns_from_rewards = learner.spec.feedback == "rewards" or get_picker(learner) is not None
    if training and learner.traits.mixes_batch_items and learns_from_rewards:
        raise UsageError(
            f"{type(learner).__name__} or its backbone mixes batch items, so it cannot be trained on rewards: the "
            "replay of a rollout would let later observations change earlier actions. Process each item separately."
        )
    _passed_settings[learner] = passed_settings | {(training, second_order), (False, False)}


def _refuse_unless_transductive(learner: Learner[Any], description: str) -> None:
    if not learner.transductive:
        raise UsageError(
            f"The backbone lets the items of a batch inform each other: {description}. Treat the first axis as "
            "independent items (use batch_first=True, LayerNorm, GroupNorm or torch.nn.BatchNorm), or "
            f"{describe_transductive_setting(learner)}, which marks the results as transductive."
        )


def _validate_evaluation(learner: Learner[Any], profile: BackboneProfile) -> None:
    """Refuse a backbone whose `profile` shows that it fails in evaluation mode, or mixes items without permission.

    If the learner is transductive, mixing is permitted, and is recorded in `learner.traits`.
    """
    if profile.evaluation_error:
        raise UsageError(f"The backbone cannot be used: {profile.evaluation_error}.")
    if profile.mixing_layer:
        _refuse_unless_transductive(learner, f"{profile.mixing_layer} mixes them in evaluation mode")
    if profile.uses_batch_statistics and not profile.is_adapted:
        _refuse_unless_transductive(learner, "a batch norm has track_running_stats=False")
    if profile.is_mixing and learner.transductive:
        learner.traits = replace(learner.traits, mixes_batch_items=True)


def _validate_training(
    learner: Learner[Any], backbone: torch.nn.Module, profile: BackboneProfile, second_order: bool
) -> None:
    """Refuse a backbone whose `profile` shows that `learner` cannot train it, and record any side effects."""
    if profile.training_error:
        raise UsageError(f"The backbone cannot be trained: {profile.training_error}.")
    if profile.is_adapted and profile.training_mixing_layer:
        _refuse_unless_transductive(learner, f"{profile.training_mixing_layer} mixes a task's queries in training mode")
    if profile.is_adapted and profile.accumulated_state:
        entry = next(iter(profile.accumulated_state))
        raise UsageError(
            f"The backbone cannot be adapted to each task: {describe_layer(backbone, entry.layer_name)} updates its "
            f"buffer {entry.name!r} in training, and all tasks would share it. Use torch.nn.BatchNorm or LayerNorm, "
            "or a learner that does not adapt its backbone."
        )
    if not profile.is_traceable:
        learner.traits = replace(learner.traits, has_side_effects=True)
    if second_order or profile.needs_second_derivative:
        _validate_second_derivative(backbone, profile, second_order)


def _validate_second_derivative(backbone: torch.nn.Module, profile: BackboneProfile, is_trpo: bool) -> None:
    """Raise a UsageError if `backbone` has an operation without a second derivative, which training needs."""
    clone = create_probe_copy(backbone).train()

    def compute_features() -> torch.Tensor:
        with isolate_state(clone, profile.state), profile.kernels():
            return clone(profile.sample.clone())

    description = find_missing_second_derivative(clone, compute_features)
    if description:
        alternative = "train.update=ppo" if is_trpo else "learner.first_order=true"
        raise UsageError(f"Training needs the backbone's second derivative, but {description}, or set {alternative}.")
