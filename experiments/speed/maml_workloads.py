"""Workloads A and B: one second-order MAML step with one inner step, and Adam.

The peers reuse one batch, so their times exclude sampling. tasksuite samples a new batch for every step. In B, all
implementations normalise queries by their own batch statistics, and have a learned 5-way head.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import networks
import torch
from benchmark import Benchmark, Workload
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import tasksuite as ts
from tasksuite.runs.records import GradientMode

INNER_LR = 0.01
FAMILIES = {"A": "sinusoid", "B": "omniglot"}
SHARED_OPTIONS = {
    "learner.inner_steps": 1,
    "learner.inner_lr": INNER_LR,
    "train.optimiser": "adam",
    "train.lr": 1e-3,
    "train.schedule": "constant",
    "train.weight_decay": 0,
    "train.ways": (),
    "train.device": "cpu",
}
OPTIONS: dict[str, dict[str, Any]] = {
    "A": {"family.shots": 10, "family.queries": 10, "train.tasks": 25, "learner.backbone": "mlp"},
    "B": {
        "family.queries": 1,
        "train.queries": 1,
        "train.tasks": 32,
        "train.pool": 0,
        "learner.backbone": "conv4",
        "learner.head": "learned",
        "learner.max_ways": 5,
        "learner.transductive": True,
        "learner.head_lr": None,
    },
}


class Problem(NamedTuple):
    """What a peer trains on. `batch` is the support inputs and targets, then the query inputs and targets."""

    network: nn.Sequential
    loss_function: Callable[[Tensor, Tensor], Tensor]
    batch: tuple[Tensor, Tensor, Tensor, Tensor]


def create_trainer(workload: str) -> ts.Trainer:
    return ts.Trainer(FAMILIES[workload], "maml", SHARED_OPTIONS | OPTIONS[workload])


def create_problem(workload: str) -> Problem:
    support, query, key = create_trainer(workload).strategies[0].batch_source.get_batch(0).rounds[0]
    batch = support.x, support.y, query.x, key.y
    if workload == "A":
        return Problem(nn.Sequential(networks.build_mlp(), nn.Linear(40, 1)), nn.functional.mse_loss, batch)
    network = nn.Sequential(networks.build_conv4(track_running_stats=False), nn.Linear(64, 5))
    return Problem(network, nn.functional.cross_entropy, batch)


def prepare_tasksuite(workload: str, mode: GradientMode) -> Benchmark:
    trainer = create_trainer(workload)
    trainer.mode = mode
    trainer.step()
    if trainer.mode != mode:
        raise SystemExit(f"The meta-gradient could not be {mode}.")
    step_count = 256 if workload == "A" else 2  # Enough steps to include the prefetching of batches.
    return Benchmark(lambda: [trainer.step() for _ in range(step_count)], step_count)


def prepare_torchopt(workload: str) -> Benchmark:
    import torchopt

    network, loss_function, batch = create_problem(workload)
    outer_optimizer = torch.optim.Adam(network.parameters())
    inner_optimizer = torchopt.MetaSGD(network, lr=INNER_LR)

    def run_step() -> None:
        outer_optimizer.zero_grad()
        initial_state = torchopt.extract_state_dict(network, by="reference")
        for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
            inner_optimizer.step(loss_function(network(support_x), support_y))
            (loss_function(network(query_x), query_y) / len(batch[0])).backward()
            torchopt.recover_state_dict(network, initial_state)
        outer_optimizer.step()

    return Benchmark(run_step)


def prepare_higher(workload: str) -> Benchmark:
    import higher

    network, loss_function, batch = create_problem(workload)
    outer_optimizer = torch.optim.Adam(network.parameters())
    inner_optimizer = torch.optim.SGD(network.parameters(), lr=INNER_LR)

    def run_step() -> None:
        outer_optimizer.zero_grad()
        for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
            with higher.innerloop_ctx(network, inner_optimizer, copy_initial_weights=False) as (model, optimizer):
                optimizer.step(loss_function(model(support_x), support_y))
                (loss_function(model(query_x), query_y) / len(batch[0])).backward()
        outer_optimizer.step()

    return Benchmark(run_step)


def prepare_vmap(workload: str, chunk_size: int = 32) -> Benchmark:
    network, loss_function, batch = create_problem(workload)
    outer_optimizer = torch.optim.Adam(network.parameters())
    initial_weights = dict(network.named_parameters())

    def compute_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss_function(functional_call(network, weights, (x,)), y)

    def compute_task_loss(support_x: Tensor, support_y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        gradients = grad(compute_loss)(initial_weights, support_x, support_y)
        adapted_weights = {name: weight - INNER_LR * gradients[name] for name, weight in initial_weights.items()}
        return compute_loss(adapted_weights, query_x, query_y)

    def run_step() -> None:
        outer_optimizer.zero_grad()
        for chunk in zip(*(tensor.split(chunk_size) for tensor in batch), strict=True):
            (vmap(compute_task_loss)(*chunk).sum() / len(batch[0])).backward()
        outer_optimizer.step()

    return Benchmark(run_step)


def prepare_metalearn(workload: str) -> Benchmark:
    from metalearn.algorithms import MAML
    from metalearn.inner_optimizers import InnerSGD
    from metalearn.loss.base import BaseLoss
    from metalearn.model_wrappers import MAML_Model

    class KeywordIgnoringWrapper(nn.Module):
        def __init__(self, module: nn.Module) -> None:
            super().__init__()
            self.module = module

        def forward(self, x: Tensor, **kwargs: object) -> Tensor:
            return self.module(x)

    class Loss(BaseLoss):
        def forward(self, out_dict: Any, targets: Any, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
            loss = loss_function(out_dict["logits"], targets["labels"])
            return loss, loss.detach()

    network, loss_function, (support_x, support_y, query_x, query_y) = create_problem(workload)
    model = MAML_Model(*map(KeywordIgnoringWrapper, network))
    learner = MAML(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        inner_optimizer=InnerSGD(model.get_fast_weights(), inner_lr=INNER_LR, first_order=False, learn_lr=False),
        support_loss_fn=Loss(),
        inner_steps=1,
        chunk_size=25 if workload == "A" else 8,
    )
    batches = repeat((support_x, {"labels": support_y}, query_x, {"labels": query_y}))
    return Benchmark(lambda: learner.step(batches))


def prepare_jax() -> Benchmark:
    """Workload A in JAX: the meta-gradient only, with no optimizer step."""
    import jax

    network, _, batch = create_problem("A")
    initial_weights = jax.device_put([parameter.detach().numpy() for parameter in network.parameters()])
    arrays = jax.device_put([tensor.numpy() for tensor in batch])

    def compute_loss(weights: Any, x: Any, y: Any) -> Any:
        for index in (0, 2):
            x = jax.nn.relu(x @ weights[index].T + weights[index + 1])
        return ((x @ weights[4].T + weights[5] - y) ** 2).mean()

    def compute_task_loss(weights: Any, support_x: Any, support_y: Any, query_x: Any, query_y: Any) -> Any:
        gradients = jax.grad(compute_loss)(weights, support_x, support_y)
        adapted_weights = [weight - INNER_LR * gradient for weight, gradient in zip(weights, gradients, strict=True)]
        return compute_loss(adapted_weights, query_x, query_y)

    def compute_batch_loss(weights: Any, *batch: Any) -> Any:
        return jax.vmap(compute_task_loss, (None, 0, 0, 0, 0))(weights, *batch).mean()

    compute_gradient = jax.jit(jax.grad(compute_batch_loss))
    return Benchmark(lambda: jax.block_until_ready(compute_gradient(initial_weights, *arrays)))


def list_implementations(workload: str) -> dict[str, Callable[[], Benchmark]]:
    return {
        "tasksuite": partial(prepare_tasksuite, workload, "compiled"),
        "tasksuite, no compiler": partial(prepare_tasksuite, workload, "traced"),
        "torchopt": partial(prepare_torchopt, workload),
        "higher": partial(prepare_higher, workload),
        "vmap": partial(prepare_vmap, workload),
        "parallel-metalearn": partial(prepare_metalearn, workload),
    }


def list_workloads() -> Iterator[tuple[str, Workload]]:
    yield "A", Workload("MAML step, sinusoid", list_implementations("A") | {"jax, gradient only": prepare_jax})
    chunked_peer = {"vmap in chunks of 8": partial(prepare_vmap, "B", chunk_size=8)}
    yield "B", Workload("MAML step, Conv-4", list_implementations("B") | chunked_peer)
