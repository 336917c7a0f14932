"""Detection of optional members that a user's subclass still defines under their names of version 0.1.0.

The library no longer reads those names, so such a subclass would give different results without an error.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from tasksuite.core.errors import UsageError
from tasksuite.core.inheritance import is_built_in

# The present name of each old one, by the name of the built-in base class whose subclasses could override it.
RENAMED_HOOKS: Mapping[str, Mapping[str, str]] = {
    "Family": {
        "caveat": "get_caveat",
        "changed": "with_options",
        "dealer": "get_sampling_plan",
        "most_ways": "max_ways",
        "prepared": "preprocess_images",
        "require": "validate_split",
        "sized": "with_size",
        "usual_shots": "default_shots",
    },
    "Pooled": {
        "contents": "get_atomic_class_names",
        "dealt": "has_pool_episodes",
        "identities": "sample_indexed_episodes",
        "origin": "dataset_id",
        "pool_in_use": "get_active_pool",
        "vary": "augment_items",
    },
    "PoolFamily": {"lot": "get_source_name"},
    "Interactive": {"counted": "summed_rollout_count"},
    "Learner": {"front": "get_input_preprocessor", "most_ways": "max_ways"},
    "FewShot": {"adapt_by_chance": "adapt_with_seeds"},
    "Sampler": {"deal": "sample_episodes", "fits": "get_eligible_mask", "nests": "is_nested"},
    "Even": {"picks": "sample_items"},
}


def validate_hook_names(cls: type) -> None:
    """Check that no user-defined class in the hierarchy of `cls` defines a hook under its old name only.

    Args:
        cls: A subclass of `Family`, `Learner` or `Sampler`. Its dataclass fields may have any name.

    Raises:
        UsageError: With the old and the present name.
    """
    user_members = {name: base for base in cls.__mro__ if not is_built_in(base) for name in vars(base)}
    field_names = [field.name for field in fields(cls)] if is_dataclass(cls) else []
    for base in filter(is_built_in, cls.__mro__):
        for old_name, new_name in RENAMED_HOOKS.get(base.__name__, {}).items():
            if old_name in user_members and new_name not in user_members and old_name not in field_names:
                replacement = f"the method `{new_name}`" if old_name == "front" else f"`{new_name}`"
                raise UsageError(
                    f"{user_members[old_name].__name__} defines `{old_name}`, which tasksuite 0.1.0 used and this "
                    f"version would ignore. Rename `{old_name}` to {replacement} (or, if it is your own helper, give "
                    "it another name)."
                )
