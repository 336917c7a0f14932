"""Traces a meta-gradient, including its inner loop, into one first-order graph, and compiles it with Inductor."""

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from tasksuite.core import torch_compat
from tasksuite.core.torch_compat import OpOverload, tree_leaves, tree_structure, tree_unflatten
from tasksuite.nn.checkpointing import preserve_buffers_and_rng
from tasksuite.nn.conv_ops import CompiledConvMode
from tasksuite.nn.parameters import find_tied_names
from tasksuite.nn.storage_aliases import StorageAliases
from tasksuite.training.batch import Batch
from tasksuite.training.objective import compute_flat_gradient

_UNIQUE_KEYWORD = "unique_id"


class GradientGraph(NamedTuple):
    """A traced gradient computation for batches of one shape."""

    run: Callable[[list[Tensor]], Tensor]  # From `Batch.get_tensors()` to the flat gradient at the current weights.
    is_stochastic: bool  # Whether it uses torch's random number generator, as dropout does.


def trace_gradient(objective: nn.Module, batch: Batch, is_compiled: bool) -> GradientGraph:
    """Trace the flat gradient of `objective` for batches with the shapes of `batch`.

    Args:
        objective: A module that maps a batch to a scalar loss.
        batch: An example batch.
        is_compiled: Whether to compile the graph. If not, it runs eager code's kernels without their Python overhead.

    Raises:
        Exception: Any error of the tracer or the compiler, as for data-dependent control flow or no C++ compiler.
    """
    state = dict(objective.named_parameters()) | dict(objective.named_buffers())
    batch_structure = tree_structure(batch)
    tied_names = find_tied_names(objective)

    def compute_traced_gradient(*tensors: Tensor) -> list[Tensor]:
        traced_state = {
            name: tensor.detach().requires_grad_(state[name].requires_grad)
            for name, tensor in zip(state, tensors, strict=False)
        }
        tied_state = {alias: traced_state[name] for alias, name in tied_names.items()}
        traced_batch = tree_unflatten(tensors[len(state) :], batch_structure)
        with CompiledConvMode() if is_compiled else nullcontext():
            loss = functional_call(objective, traced_state | tied_state, (traced_batch,), tie_weights=False)
        return [compute_flat_gradient(loss, [tensor for tensor in traced_state.values() if tensor.requires_grad])]

    weights = StorageAliases(list(state.values()))  # They share the weights' memory, so the graph sees every update.
    example_inputs = [*weights.aliases, *(tensor.clone() for tensor in batch.get_tensors())]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Users cannot act on the compiler's internal deprecation warnings.
        # With fake tensors, data-dependent control flow raises instead of being fixed at the example's branch.
        traced = make_fx(compute_traced_gradient, tracing_mode="fake", _allow_non_fake_inputs=True)(*example_inputs)
        traced.graph.eliminate_dead_code()
        run_graph: Callable[..., Any] = GraphModule(traced, traced.graph).forward
        if is_compiled:
            run_graph = _compile_with_inductor(_merge_common_subexpressions(traced), example_inputs)
    # Some kernels fail only when they run, and a CUDA graph is recorded on a later call. Raising here lets the caller
    # fall back to another mode.
    warmup_count = 1 if example_inputs[0].is_cpu else 3
    with preserve_buffers_and_rng(objective):
        for _ in range(warmup_count):
            run_graph(*example_inputs)
    operators = [node.target for node in traced.graph.nodes if isinstance(node.target, OpOverload)]
    is_stochastic = any(torch.Tag.nondeterministic_seeded in operator.tags for operator in operators)

    def compute_gradient(tensors: list[Tensor]) -> Tensor:
        weights.refresh()
        return run_graph(*weights.aliases, *tensors)[0]

    return GradientGraph(compute_gradient, is_stochastic)


def _get_output_storages(node: Node) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)}


def _merge_common_subexpressions(traced: GraphModule) -> GraphModule:
    """Merge equal nodes, except those whose outputs are later modified in place, as by a network's `x += y`."""
    nodes = [node for node in traced.graph.nodes if isinstance(node.target, OpOverload)]
    mutating_nodes = [node for node in nodes if node.target._schema.is_mutable]
    mutated_storages = {storage for node in mutating_nodes for storage in _get_output_storages(node)}
    for node in nodes:
        allocated_storages = _get_output_storages(node) & mutated_storages
        if allocated_storages:
            mutated_storages -= allocated_storages
            node.update_kwarg(_UNIQUE_KEYWORD, node.name)  # A temporary argument that makes the node unequal to others.
    merged_graph = torch_compat.eliminate_common_subexpressions(traced.graph)
    for node in merged_graph.nodes:
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != _UNIQUE_KEYWORD}
    return GraphModule(traced, merged_graph)


def _compile_with_inductor(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Compile `graph`. Inductor caches the result on disk under a hash of the graph, so a later run only traces."""
    for node in graph.graph.nodes:
        node.meta.clear()  # It refers to the trace's fake tensors, and the compiler creates its own.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # It warns of a missing CUDA on CPUs.
    is_cpu = example_inputs[0].is_cpu
    # The lower threshold stores each pooling window's argmax, which Inductor would otherwise recompute at every read.
    config = {"cpp_wrapper": is_cpu, "triton.cudagraphs": not is_cpu, "realize_reads_threshold": 3}
    run_compiled: Callable[..., Any] = torch_compat.compile_graph(
        graph, example_inputs, dynamic_shapes="from_example_inputs", options={"config_patches": config}
    )

    def replay_cuda_graph(*tensors: Tensor) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return [output.clone() for output in run_compiled(*tensors)]  # The next replay overwrites the outputs.

    return run_compiled if is_cpu else replay_cuda_graph
