"""What a run or a score depends on besides its options: the user's code and the input files that options name."""

import sys
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from tasksuite.core import atomic_io, registry
from tasksuite.core.code_signature import CodeSignature, compute_signature, hash_installed_package
from tasksuite.core.data_files import hash_data_file
from tasksuite.core.definition_hash import is_user_class
from tasksuite.data import hash_model_directory
from tasksuite.families.user_data.capabilities import HasExamples, HasMetadata
from tasksuite.protocol import Family, Learner, get_base_family, get_capability, get_checksum
from tasksuite.runs import models
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model
from tasksuite.sampling.pool_family import PoolBacked, PoolFamily
from tasksuite.sampling.sampler_option import resolve_sampler_class
from tasksuite.sampling.samplers import Sampler
from tasksuite.wrappers.chain import get_family_options
from tasksuite.wrappers.cross_domain import CrossDomainWrapper

Signatures = dict[str, CodeSignature]  # by component, such as `family`, `learner` or `learner.backbone`
WEIGHTS_FILE = "weights.safetensors"  # in a run's directory


def is_json_value(value: Any) -> bool:
    """Return whether the option `value` can be stored in JSON: a scalar, a path, or a list or tuple of those."""
    if isinstance(value, list | tuple):
        return all(map(is_json_value, value))
    return isinstance(value, str | int | float | PathLike | None)


def sign_options(group: str, options: Mapping[str, Any]) -> Signatures:
    """Return a code signature (source hashes) for each option that is a `file.py:name` or a Python object.

    The keys have the form `group.key`.
    """
    signatures = {}
    for key, value in options.items():
        if registry.get_reference_file(value):
            signatures[f"{group}.{key}"] = compute_signature(registry.load_reference(value))
        elif not is_json_value(value):
            signatures[f"{group}.{key}"] = compute_signature(value)
    return signatures


def _list_plug_in_packages(cls: type) -> set[str]:
    """Return the installed packages, other than this library, that define the component `cls` or one of its bases."""
    bases = [base for base in cls.__mro__ if issubclass(base, Family | Learner | Sampler) and not is_user_class(base)]
    return {base.__module__.partition(".")[0] for base in bases} - {"tasksuite"}


def _sign_class(group: str, cls: type, options: Mapping[str, Any]) -> Signatures:
    """Return the code signatures of `options`, and under the key `group` that of `cls` unless it is built in."""
    plug_in_hashes = {name: hash_installed_package(sys.modules[name]) for name in sorted(_list_plug_in_packages(cls))}
    signatures = sign_options(group, options)
    if is_user_class(cls) or plug_in_hashes:
        option_strings = [str(value) for value in options.values() if isinstance(value, str | PathLike)]
        signature = compute_signature(getattr(cls, "function", cls) if group == "family" else cls, option_strings)
        signatures[group] = signature.model_copy(update={"files": signature.files | plug_in_hashes})
    return signatures


def sign_family(family: Family) -> Signatures:
    """Return the signatures of the user's code in `family`, its options and any `Dataset` class that it reads."""
    base = get_base_family(family)
    options = get_family_options(family)
    signatures = _sign_class("family", type(base), options)
    if isinstance(base, PoolFamily) and options["sampler"] in registry.TARGETS["sampler"]:
        signatures |= _sign_class("family.sampler", resolve_sampler_class(base.sampler), {})
    dataset = get_capability(family, HasExamples)
    if dataset is not None and is_user_class(dataset.content_type):
        signatures["family"] = compute_signature(dataset.content_type)
    return signatures


def sign_components(mixture: Mixture, model: Model) -> Signatures:
    """Return the code signatures (source hashes) of all user code in a run, by component.

    With several families, a family's keys end with its one-based index in the mixture.
    """
    learner_class = type(models.list_learners(model)[0])
    signatures = _sign_class("learner", learner_class, models.get_learner_options(model, mixture))
    for number, family in enumerate(mixture.members, 1):
        suffix = f" {number}" if mixture.is_mixed else ""
        signatures |= {key + suffix: signature for key, signature in sign_family(family).items()}
    return signatures


def list_code_changes(stored_signatures: Signatures, current_signatures: Signatures) -> list[str]:
    """Return a phrase for each changed file or definition, among the components that both arguments have."""
    changes = []
    for component, stored_signature in stored_signatures.items():
        current_signature = current_signatures.get(component, stored_signature)
        changed_files = stored_signature.list_changed_files(current_signature)
        changes += changed_files
        if not changed_files and not stored_signature.has_same_definition(current_signature):
            changes.append(f"the definition of {component} or a value that it uses")
    return list(dict.fromkeys(changes))


def hash_named_inputs(group: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the hashes of the runs, local pretrained models and description tables that `options` name."""
    hashes = {}
    for key, value in options.items():
        name = key.rpartition(".")[2]
        model_directory = registry.get_model_directory(value)
        if model_directory:
            # A sentence-transformers model keeps further layers in subdirectories such as `2_Dense`.
            layer_directories = [path for path in sorted(model_directory.glob("[2-9]_*")) if path.is_dir()]
            hashes[f"{group}.{key}"] = " ".join(map(hash_model_directory, [model_directory, *layer_directories]))
        elif name in ("start", "judge") and isinstance(value, str | PathLike) and Path(value, WEIGHTS_FILE).is_file():
            hashes[f"{group}.{key}"] = atomic_io.read_metadata(Path(value, WEIGHTS_FILE)).get("sha256", "")[:16]
        elif name == "descriptions" and isinstance(value, str | PathLike) and Path(value).is_file():
            hashes[f"{group}.{key}"] = hash_data_file(Path(value))
    return hashes


def _describe_training_data(family: Family) -> Iterator[object]:
    """Yield values that change with the training and validation data. `Record.data` covers a user's data set."""
    yield get_checksum(family)
    is_user_family = is_user_class(type(get_base_family(family)))
    pool_family = get_capability(family, PoolBacked)
    cross_domain = get_capability(family, CrossDomainWrapper)
    for split in ("train", "val"):
        if split not in family.splits:
            continue
        if cross_domain is not None:
            yield cross_domain.get_query_pool(split).checksum
        if is_user_family:
            yield compute_fingerprint(family, split) if pool_family is None else pool_family.pool(split).checksum
        elif pool_family is not None and get_capability(family, HasMetadata) is None:
            # The item count detects that a partial copy was completed, without reading gigabytes.
            yield len(pool_family.pool(split).items)


def hash_training_inputs(
    mixture: Mixture, signatures: Signatures, options: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """Return the hashes of a run's inputs other than code, by a description of each.

    Args:
        mixture: The training families.
        signatures: From `sign_components`.
        options: The run's options, by group.
    """
    hashes = {
        f"the initial weights of {component}": signature.weights
        for component, signature in signatures.items()
        if signature.weights
    }
    for group, group_options in options.items():
        hashes |= hash_named_inputs(group, group_options)
    for label, family in mixture.families.items():
        hashes[f"the data of {label}"] = " ".join(map(str, _describe_training_data(family))).strip()
    return {description: value for description, value in hashes.items() if value}
