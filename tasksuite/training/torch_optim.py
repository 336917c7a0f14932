"""Builds the `torch.optim` optimizer and scheduler that `train.optimiser` and `train.schedule` specify.

A specification is a class name with optional keyword arguments, as in `SGD(momentum=0.9)`, or a factory, which is a
callable or a `file.py:name`. Arguments are parsed as literals, and are never executed.
"""

import ast
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, optim
from torch.optim import lr_scheduler

from tasksuite.core import registry
from tasksuite.core.errors import UsageError, create_unknown_name_error

type Specification = str | Callable[..., Any]

BUILT_IN_OPTIMIZERS = ("adam", "muon")
BUILT_IN_SCHEDULES = ("linear", "cosine", "constant")


def _list_classes(module: ModuleType, base: type) -> dict[str, type]:
    return {
        name: cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base and not name.startswith("_")
    }


_OPTIMIZER_CLASSES = _list_classes(optim, optim.Optimizer)
_SCHEDULER_CLASSES = _list_classes(lr_scheduler, lr_scheduler.LRScheduler)


def _parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `Name` or `Name(key=literal, ...)` into the name and the keyword arguments."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], keywords):
                arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords if keyword.arg}
                if len(arguments) == len(keywords):
                    return name, arguments
    except SyntaxError, TypeError, ValueError:
        pass
    raise UsageError("Write a name, or a name with Python literals as keyword arguments: Name(rate=0.9, flag=True).")


def _normalize_specification(
    value: Any, kind: str, built_in_names: Collection[str], classes: Mapping[str, type]
) -> Specification:
    """Validate a specification, and return it in a canonical form, so that equal ones identify the same run."""
    if callable(value) or registry.get_reference_file(value):
        return registry.make_absolute(value)
    if not isinstance(value, str):
        raise UsageError(f"Give the name of the {kind}, or a factory.")
    name, arguments = _parse_call(value)
    if name not in built_in_names and name not in classes:
        raise create_unknown_name_error(kind, name, [*classes, *built_in_names])
    if not arguments:
        return name
    if name in built_in_names:
        raise UsageError(f"The built-in {kind} {name} takes no arguments. Name a class of torch.optim instead.")
    parameter_names = list(inspect.signature(classes[name]).parameters)[1:]
    for key in arguments:
        if key not in parameter_names:
            raise create_unknown_name_error(f"argument of {name}:", key, parameter_names)
    return f"{name}({', '.join(f'{key}={arguments[key]!r}' for key in sorted(arguments))})"


def normalize_optimizer(value: Any) -> Specification:
    """Validate a value of `train.optimiser`, and return its canonical form."""
    return _normalize_specification(value, "optimizer", BUILT_IN_OPTIMIZERS, _OPTIMIZER_CLASSES)


def normalize_schedule(value: Any) -> Specification:
    """Validate a value of `train.schedule`, and return its canonical form."""
    return _normalize_specification(value, "schedule", BUILT_IN_SCHEDULES, _SCHEDULER_CLASSES)


def _resolve_factory(specification: Specification, classes: Mapping[str, type]) -> Callable[..., Any]:
    if callable(specification):
        return specification
    if registry.get_reference_file(specification):
        return registry.load_reference(specification)
    name, arguments = _parse_call(specification)
    return partial(classes[name], **arguments)


def _call_factory[Result](key: str, usage: str, result_type: type[Result], factory: Callable[[], Any]) -> Result:
    """Return `factory()`. An invalid argument or result raises a `UsageError` that names the option `key`."""
    try:
        result = factory()
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{key} cannot be built as {usage}: {error}") from error
    if not isinstance(result, result_type):
        raise UsageError(f"{key} must return a torch {result_type.__name__} from {usage}; got {type(result).__name__}.")
    return result


def build_optimizer(
    specification: Specification, named_parameters: Sequence[tuple[str, Tensor]], learning_rate: float
) -> optim.Optimizer:
    """Build the optimizer of `train.optimiser`, as `factory(named_parameters, lr=learning_rate)`.

    Raises:
        UsageError: If the factory rejects its arguments, or the optimizer cannot apply one dense gradient to each of
            the parameters.
    """
    factory = _resolve_factory(specification, _OPTIMIZER_CLASSES)
    if isinstance(factory, partial) and "lr" in factory.keywords:
        raise UsageError(f"train.optimiser has the argument lr={factory.keywords['lr']}. Set train.lr instead.")
    bound_factory = partial(factory, list(named_parameters), lr=learning_rate)
    optimizer = _call_factory("train.optimiser", "optimizer(named_parameters, lr=lr)", optim.Optimizer, bound_factory)
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise UsageError(
            f"train.optimiser cannot be {type(optimizer).__name__}: a step provides one dense gradient, and no "
            "closure. Choose another optimizer."
        )
    optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    missing_names = [name for name, parameter in named_parameters if id(parameter) not in optimized_ids]
    if missing_names:
        raise UsageError(
            f"train.optimiser omits the parameter {missing_names[0]}. Add it to a parameter group, with lr=0 to keep "
            "it constant."
        )
    return optimizer


def _get_default_arguments(scheduler_class: Any, step_count: int) -> dict[str, Any]:
    arguments_by_class: dict[type, dict[str, Any]] = {
        lr_scheduler.CosineAnnealingLR: {"T_max": step_count},
        lr_scheduler.OneCycleLR: {"total_steps": step_count},
        lr_scheduler.PolynomialLR: {"total_iters": step_count},
        # A relative threshold has the wrong sign for a negative score.
        lr_scheduler.ReduceLROnPlateau: {"threshold_mode": "abs"},
    }
    return arguments_by_class.get(scheduler_class, {})


def build_scheduler(
    specification: Specification, optimizer: optim.Optimizer, step_count: int
) -> lr_scheduler.LRScheduler:
    """Build the scheduler of `train.schedule`, as `factory(optimizer)`.

    A factory that has a parameter `total_steps` without a value also receives `step_count`.

    Raises:
        UsageError: If the factory rejects its arguments, or the schedule ends before step `step_count`.
    """
    factory = partial(_resolve_factory(specification, _SCHEDULER_CLASSES))  # This flattens a nested `partial`.
    default_arguments = _get_default_arguments(factory.func, step_count)

    def create_scheduler() -> Any:
        if "total_steps" in inspect.signature(factory).parameters:
            default_arguments["total_steps"] = step_count
        return factory(optimizer, **default_arguments | factory.keywords)

    scheduler = _call_factory("train.schedule", "scheduler(optimizer)", lr_scheduler.LRScheduler, create_scheduler)
    if scheduler.optimizer is not optimizer:
        raise UsageError("train.schedule must return a scheduler of the optimizer that it receives.")
    if isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps < step_count:
        raise UsageError(
            f"train.schedule has total_steps={scheduler.total_steps}, below train.steps={step_count}. Omit it."
        )
    return scheduler
