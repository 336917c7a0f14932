"""Exports one adapted task as a `torch.export` archive, which runs without this library."""

import json
import warnings
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn
from torch.export import ExportedProgram

from tasksuite import spaces
from tasksuite.core import output_files
from tasksuite.core.errors import UsageError
from tasksuite.core.versions import get_library_version
from tasksuite.inference.adapted_learner import AdaptedTask
from tasksuite.inference.answers import Answers, compute_class_probabilities, compute_values
from tasksuite.inference.export_inputs import ProgramInput, get_unit
from tasksuite.inference.tracing import Stage, trace_program
from tasksuite.nn.module_copy import copy_module
from tasksuite.protocol import Family, FormatsAnswers, Learner, Query, ReadsFiles, get_capability
from tasksuite.protocol.runner import get_preprocessor
from tasksuite.readers.table_schema import TableSchema

METADATA_NAME = "metadata.json"
_METADATA_FORMAT = 1
_COMMAND = "predict --export"
_TRACED_BATCH_SIZE = 3
_VERIFIED_BATCH_SIZES = (1, 7)
_TOLERANCE = 1e-3  # Of a probability, or of a value relative to the target's scale.


def validate_export_path(path: Path) -> None:
    """Raise a UsageError unless `path` is a writable `.pt2` file that is new, or is an unmodified export."""
    if path.suffix != ".pt2":
        raise UsageError(f"The path of an exported program must end in .pt2; got {path}.")
    output_files.validate_output_file(path, _COMMAND)


def validate_exportable_family(family: Family) -> None:
    """Raise a UsageError unless `family` is one of classification or regression on images, tables, arrays or text."""
    targets = family.spec.targets
    if not isinstance(targets, spaces.Choice | spaces.Scaled) and not (
        type(targets) is Box and len(targets.shape) == 1
    ):
        raise UsageError(
            f"Only classes and values can be exported, but the targets are {spaces.describe_space(targets)}. "
            "Store the predictor with --save."
        )
    if get_capability(family, ReadsFiles) is not None or get_capability(family, FormatsAnswers) is not None:
        raise UsageError(
            "This family reads its inputs or formats its answers with its own Python code, which cannot be exported. "
            "Store the predictor with --save."
        )


def _create_stages(learner: Learner[Any], task: AdaptedTask, target_space: Space[Any]) -> list[Stage]:
    """Return the functions that lead from preprocessed inputs to the program's outputs."""

    def predict_targets(x: Tensor) -> Any:
        item_mask = torch.ones(1, x.shape[0], dtype=torch.bool)
        way_mask = torch.ones(1, len(task.class_names), dtype=torch.bool)
        prediction = learner.predict(task.state, Query(learner.embed(x)[None], item_mask, way_mask))
        if task.class_names:
            return compute_class_probabilities(prediction, len(task.class_names))
        means, stds = compute_values(prediction, target_space)
        if stds is None:
            raise UsageError(
                f"The learner must predict a Normal or a Mixture to be exported; got {type(prediction).__name__}."
            )
        return means.double(), stds.double()

    preprocessor = get_preprocessor(learner)
    return [*(preprocessor.list_export_stages() if preprocessor else ()), predict_targets]


def _describe_outputs(class_names: list[str], target_space: Space[Any], schema: TableSchema) -> dict[str, Any]:
    if class_names:
        output = {"name": "probabilities", "dtype": "float32", "shape": ["batch", len(class_names)]}
        return {"outputs": [output], "classes": class_names}
    (target_count,) = target_space.shape or ()
    names = schema.target_columns
    if len(names) != target_count:
        names = [str(index) for index in range(target_count)]
    return {
        "outputs": [{"name": name, "dtype": "float64", "shape": ["batch", target_count]} for name in ("mean", "std")],
        "targets": [{"name": name, "unit": get_unit(schema, name)} for name in names],
    }


def _measure_error(outputs: Any, answers: Answers, class_names: list[str], target_space: Space[Any]) -> float:
    """Return the largest difference between `outputs` and `answers`, in the units of `_TOLERANCE`."""
    if class_names:
        expected = torch.tensor([[(answer.probabilities or {})[name] for name in class_names] for answer in answers])
        return float((outputs - expected).abs().max())
    rows = [[answer.prediction, answer.spread] for answer in answers]
    expected = torch.tensor(rows, dtype=torch.float64).view(len(answers), 2, -1)
    if isinstance(target_space, spaces.Scaled):
        scale = torch.maximum(target_space.scale, (expected[:, :1] - target_space.mean).abs())
    else:
        scale = expected[:, :1].abs().clamp(min=1)
    return float(((torch.stack(outputs, 1) - expected) / scale).abs().max())


def _serialize_program(program: ExportedProgram, metadata: dict[str, Any]) -> tuple[bytes, nn.Module]:
    """Return the content of the archive, and the module that loading it gives."""
    buffer = BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No complete tensor found")  # It concerns only tensors on a GPU.
            torch.export.save(program, buffer, extra_files={METADATA_NAME: json.dumps(metadata, indent=2)})
        buffer.seek(0)
        return buffer.getvalue(), torch.export.load(buffer).module()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"torch.export cannot serialize this learner or its backbone: {cause}. Store the predictor with --save."
        ) from error


def export_task(
    path: Path,
    learner: Learner[Any],
    task: AdaptedTask,
    program_input: ProgramInput,
    schema: TableSchema,
    predict_queries: Callable[[Any], Answers],
    metadata: dict[str, Any],
) -> None:
    """Trace a learner, verify the serialized program, and only then write it.

    Args:
        path: The archive to write.
        learner: The learner, on the CPU.
        task: The result of its adaptation, on the CPU.
        program_input: The program's input.
        schema: The predictor's table schema, which names the targets.
        predict_queries: The function that the program must reproduce.
        metadata: Further entries of the archive's JSON file.

    Raises:
        UsageError: If the learner cannot be traced, the program's answers differ, or `path` cannot be written.
    """
    target_space = learner.spec.targets
    mixes_items = learner.transductive or learner.traits.mixes_batch_items
    generator = torch.Generator().manual_seed(0)
    example = program_input.create_example(_TRACED_BATCH_SIZE, generator)
    with torch.no_grad():
        # Tracing may leave fake tensors in a module's attributes.
        stages = _create_stages(copy_module(learner).eval(), task, target_space)
        program = trace_program(program_input.encode, stages, example, program_input.dynamic_axes, mixes_items)
    metadata = {
        "format": _METADATA_FORMAT,
        "versions": {"tasksuite": get_library_version(), "torch": torch.__version__},
        **metadata,
        "transductive": mixes_items,
        "input": program_input.describe(),
        **_describe_outputs(task.class_names, target_space, schema),
    }
    content, loaded_module = _serialize_program(program, metadata)
    for batch_size in _VERIFIED_BATCH_SIZES:
        x = program_input.create_example(batch_size, generator)
        answers = predict_queries(program_input.convert_to_queries(x))
        try:
            error = _measure_error(loaded_module(x), answers, task.class_names, target_space)
        except (AssertionError, RuntimeError) as cause:
            raise UsageError(
                f"The exported program fails on a batch of {batch_size}: {cause}. Store the predictor with --save."
            ) from cause
        if not error <= _TOLERANCE:
            raise UsageError(
                f"On a batch of {batch_size}, the exported program differs from predict by {error:.2g}, and the "
                f"tolerance is {_TOLERANCE:g}. The learner or its backbone may be random, or branch on the batch size. "
                "Change that, or store the predictor with --save."
            )
    output_files.write_output_file(path, content, _COMMAND)
