"""Traces a sequence of functions into one `torch.export` program with a dynamic batch size."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule

from tasksuite.core.errors import UsageError
from tasksuite.core.torch_compat import OpOverload, map_impl

Stage = Callable[[Tensor], Any]
"""A function of one tensor of shape `batch ...`. It returns such a tensor or, if it is the last, a tuple of them."""

_PORTABLE_NAMESPACES = ("aten", "prims")
_MAX_CAUSE_LENGTH = 300


class _FunctionModule(nn.Module):
    """Wraps a function for `torch.export`, which stores only those captured tensors that the function uses."""

    def __init__(self, function: Stage) -> None:
        super().__init__()
        self._call_function = lambda x: function(x)

    def forward(self, x: Tensor) -> Any:
        return self._call_function(x)


class _TracedStage(nn.Module):
    """A stage's graph with its tensors as buffers. If `is_per_item`, the graph takes one item, and runs in a loop."""

    def __init__(self, program: ExportedProgram, is_per_item: bool) -> None:
        super().__init__()
        self._run_graph = program.graph_module.forward
        self._is_per_item = is_per_item
        tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
        for index, input_spec in enumerate(program.graph_signature.input_specs[:-1]):
            # A view would store its whole base, which may hold the support.
            self.register_buffer(f"tensor_{index}", tensors[input_spec.target].detach().clone())

    def _run_item(self, item: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output[0].clone() for output in self._run_graph(*tensors, item[None]))

    def forward(self, x: Tensor) -> Any:
        tensors = list(self.buffers())
        x = x.contiguous()
        outputs = map_impl(self._run_item, [x], tensors) if self._is_per_item else self._run_graph(*tensors, x)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Pipeline(nn.Module):
    def __init__(self, encoder: Stage, stages: Sequence[_TracedStage]) -> None:
        super().__init__()
        self._encoder = encoder
        self.stages = nn.Sequential(*stages)

    def forward(self, x: Tensor) -> Any:
        return self.stages(self._encoder(x))


@contextmanager
def _silence_tracer() -> Iterator[None]:
    """Hide the warnings, log records and partial graphs that PyTorch prints when a trace fails."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled_level)


def _export_module(module: nn.Module, example: Tensor, dynamic_axes: Sequence[int]) -> ExportedProgram:
    dimensions = {axis: Dim(f"axis_{axis}" if axis else "batch", min=1) for axis in dynamic_axes}
    return torch.export.export(module, (example,), dynamic_shapes=(dimensions,), strict=False)


def _export_stage(stage: Stage, example: Tensor, dynamic_axes: Sequence[int]) -> ExportedProgram:
    # The empty table decomposes nothing, but the pass removes `vmap` and in-place operations.
    program = _export_module(_FunctionModule(stage), example, dynamic_axes).run_decompositions({})
    if any(output_spec.kind != OutputKind.USER_OUTPUT for output_spec in program.graph_signature.output_specs):
        raise RuntimeError("it modifies its input or its state")
    return program


def _trace_stage(stage: Stage, example: Tensor, dynamic_axes: Sequence[int], mixes_items: bool) -> _TracedStage:
    try:
        return _TracedStage(_export_stage(stage, example, dynamic_axes), is_per_item=False)
    except Exception:  # `len(x)` or a Python loop over the batch specializes its size.
        if mixes_items:
            raise
    return _TracedStage(_export_stage(stage, example[:1].clone(), dynamic_axes[1:]), is_per_item=True)


def _prepare_for_distribution(program: ExportedProgram) -> None:
    """Remove the stack traces, which hold local paths and source code, and refuse operators that need an import."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta.pop("stack_trace", None)
            if isinstance(node.target, OpOverload) and node.target.namespace not in _PORTABLE_NAMESPACES:
                raise RuntimeError(f"it calls the custom operator {node.target}, which PyTorch alone cannot load")


def trace_program(
    encoder: Stage, stages: Sequence[Stage], example: Tensor, dynamic_axes: Sequence[int], mixes_items: bool
) -> ExportedProgram:
    """Export the composition of `encoder` and `stages`.

    A stage that cannot be traced with a symbolic batch size is traced for one item, and the program maps it over the
    batch.

    Args:
        encoder: The first function. It must support symbolic sizes.
        stages: The further functions, in order.
        example: An input of `encoder`. Its dynamic sizes must be distinct and greater than 1.
        dynamic_axes: The axes of `example` that may have any size, starting with 0.
        mixes_items: Whether an item's result may depend on the other items, which rules out mapping over them.

    Raises:
        UsageError: If a stage cannot be traced.
    """
    traced_stages = []
    try:
        with _silence_tracer():
            x = encoder(example).contiguous()
            # An encoder that retains the shape, as that of text does, passes its dynamic axes to the first stage.
            stage_axes = dynamic_axes if x.shape == example.shape else [0]
            for stage in stages:
                output = stage(x)
                traced_stages.append(_trace_stage(stage, x, stage_axes, mixes_items))
                x = output.contiguous() if isinstance(output, Tensor) else output
                stage_axes = [0]
            program = _export_module(_Pipeline(encoder, traced_stages), example, dynamic_axes)
            _prepare_for_distribution(program)
    except UsageError:
        raise
    except Exception as error:  # The tracer raises many types, as does a user's module when it meets a fake tensor.
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__
        raise UsageError(
            f"torch.export cannot trace this learner or its backbone: {cause}. Only tensor operations whose control "
            "flow does not depend on the inputs can be exported. Change those, or store the predictor with --save."
        ) from error
    return program
