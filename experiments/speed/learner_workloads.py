"""Workloads K: a training step and an evaluation for each kind of learner, at the default size and at ten times it.

The peers have the same backbone, width and sizes. They reuse one batch, so their times exclude sampling.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import networks
import plain_learners
import torch
from benchmark import Benchmark, Workload
from gymnasium.spaces import MultiDiscrete
from torch import Tensor, nn

import tasksuite as ts
from tasksuite import spaces

PEER_CLASSES = {
    "protonet": plain_learners.ProtoNet,
    "ridge": plain_learners.Ridge,
    "cnp": plain_learners.CNP,
    "recurrent": plain_learners.Recurrent,
    "transformer": plain_learners.Transformer,
}
# The learner options that match the peer's architecture.
MATCHING_OPTIONS = {
    "maml": {"head": "learned", "head_lr": None, "inner_lr": 0.001, "inner_clip": None},
    "transformer": {"width": 64, "layers": 4},
    "cnp": {"mixture": 0},
}
TRAIN_OPTIONS = {
    "train.pool": 0,
    "train.ways": (),
    "train.shots": (),
    "train.queries": None,
    "train.optimiser": "adam",
    "train.lr": 1e-5,
    "train.steps": 10**6,
    "train.device": "cpu",
}


@cache
def get_noise_pool(has_tokens: bool) -> ts.Pool:
    items = torch.randint(2000, (4000, 32)) if has_tokens else torch.rand(4000, 3, 32, 32)
    return ts.Pool(items, torch.full((100,), 40), [f"class {index}" for index in range(100)])


@dataclass(frozen=True)
class NoiseFamily(ts.PoolFamily):
    """Random colour images or token sequences. The time of a step does not depend on their content."""

    has_tokens: bool = False

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(MultiDiscrete([2000] * 32) if self.has_tokens else spaces.images(3, 32), spaces.Choice())

    def pool(self, split: str) -> ts.Pool:
        return get_noise_pool(self.has_tokens)


class Case(NamedTuple):
    """A learner, a family and their sizes."""

    learner: str
    family: Any
    backbone: Callable[[], nn.Module] | str  # For a built-in name, the peer uses the equivalent from `networks`.
    family_options: dict[str, int]
    task_count: int  # in a training step
    episode_count: int  # in an evaluation
    inner_steps: int = 1


def list_cases() -> Iterator[tuple[str, Case]]:
    curve_sizes = {"shots": 10, "queries": 25}
    class_sizes = {"ways": 5, "shots": 1, "queries": 5}
    for learner in ("maml", "ridge", "cnp", "recurrent", "transformer"):
        yield learner, Case(learner, "sinusoid", "mlp", curve_sizes, 32, 1000)
        yield f"{learner} x10 shots", Case(learner, "sinusoid", "mlp", curve_sizes | {"shots": 100}, 32, 1000)
    yield "maml x10 tasks", Case("maml", "sinusoid", "mlp", curve_sizes, 320, 10_000)
    yield "maml x10 steps", Case("maml", "sinusoid", "mlp", curve_sizes, 32, 1000, inner_steps=10)
    yield "maml conv4", Case("maml", "omniglot", "conv4", class_sizes, 4, 32)
    yield "maml conv4 x10 ways", Case("maml", "omniglot", "conv4", class_sizes | {"ways": 50}, 1, 4)
    yield "protonet conv4", Case("protonet", "omniglot", "conv4", class_sizes, 4, 1000)
    yield "protonet conv4 x10 ways", Case("protonet", "omniglot", "conv4", class_sizes | {"ways": 50}, 4, 1000)
    for learner, episode_count in (("maml", 32), ("protonet", 1000)):
        backbones = {
            "resnet18": partial(networks.build_resnet18, track_running_stats=learner != "maml"),
            "vit": networks.VisionTransformer,
            "lstm": networks.TextLSTM,
        }
        for name, backbone in backbones.items():
            family = NoiseFamily(has_tokens=name == "lstm")
            yield f"{learner} {name}", Case(learner, family, backbone, class_sizes, 4, episode_count)


def create_learner_options(case: Case) -> dict[str, Any]:
    backbone = case.backbone if isinstance(case.backbone, str) else case.backbone()
    options = MATCHING_OPTIONS.get(case.learner, {}) | {"backbone": backbone}
    if case.learner == "maml":
        layers = backbone.modules() if isinstance(backbone, nn.Module) else ()
        options["transductive"] = backbone == "conv4" or any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        options["inner_steps"] = case.inner_steps
        if "ways" in case.family_options:
            options["max_ways"] = case.family_options["ways"]
    return options


def prepare_step(case: Case) -> Benchmark:
    """The gradient mode is the one that a long run would select."""
    options = TRAIN_OPTIONS | {"train.tasks": case.task_count}
    options |= {f"learner.{key}": value for key, value in create_learner_options(case).items()}
    trainer = ts.Trainer(ts.family(case.family, **case.family_options), case.learner, options)
    trainer.choose_mode()
    step_count = 64 if case.backbone == "mlp" else 1
    return Benchmark(lambda: [trainer.step() for _ in range(step_count)], step_count)


def prepare_evaluation(case: Case) -> Benchmark:
    family = ts.family(case.family, **case.family_options)
    learner = ts.learner(case.learner, family, create_learner_options(case))
    evaluate = partial(ts.evaluate, learner, family, episodes=case.episode_count, options={"train.device": "cpu"})
    return Benchmark(evaluate, case.episode_count)


def create_peer(case: Case, task_count: int, use_vmap: bool) -> tuple[nn.Module, tuple[Tensor, ...], Tensor]:
    """Return the peer's model, its inputs for one batch of `task_count` tasks, and the query targets."""
    support, query, key = ts.family(case.family, **case.family_options).episodes("train", range(task_count))
    equivalents = {
        "mlp": networks.build_mlp,
        "conv4": partial(networks.build_conv4, track_running_stats=case.learner != "maml"),
    }
    backbone = equivalents.get(case.backbone, case.backbone)()
    feature_count = backbone(query.x[0]).shape[1]
    ways = case.family_options.get("ways", 0)
    if case.learner == "maml":
        model = plain_learners.MAML(backbone, feature_count, ways, case.inner_steps, use_vmap)
    else:
        model = PEER_CLASSES[case.learner](backbone, feature_count, ways)
    return model, (support.x, support.y, query.x), key.y


def prepare_plain_step(case: Case, use_vmap: bool) -> Benchmark:
    model, inputs, targets = create_peer(case, case.task_count, use_vmap)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def run_step() -> None:
        optimizer.zero_grad()
        plain_learners.compute_loss(model(*inputs), targets).backward()
        optimizer.step()

    return Benchmark(run_step)


def prepare_plain_evaluation(case: Case, use_vmap: bool) -> Benchmark:
    """The peer evaluates one batch, because its cost per batch is constant."""
    task_count = 250 if case.backbone == "mlp" else case.task_count
    model, inputs, targets = create_peer(case, task_count, use_vmap)

    @torch.no_grad()
    def evaluate_batch() -> float:
        return float(plain_learners.compute_loss(model.eval()(*inputs), targets))

    return Benchmark(evaluate_batch, task_count)


def list_peer_names(case: Case) -> list[str]:
    if case.learner != "maml":
        return ["plain"]
    if case.backbone is networks.TextLSTM:  # `vmap` has no batching rule for an LSTM.
        return ["loop"]
    if case.backbone == "mlp":  # A loop is far slower than `vmap` here.
        return ["vmap"]
    return ["vmap", "loop"]


def list_workloads() -> Iterator[tuple[str, Workload]]:
    stages = {"step": (prepare_step, prepare_plain_step), "evaluation": (prepare_evaluation, prepare_plain_evaluation)}
    for name, case in list_cases():
        for stage, (prepare, prepare_peer) in stages.items():
            implementations = {"tasksuite": partial(prepare, case)}
            for peer_name in list_peer_names(case):
                implementations[peer_name] = partial(prepare_peer, case, use_vmap=peer_name == "vmap")
            yield f"K-{name.replace(' ', '-')}-{stage}", Workload(f"{name}: {stage}", implementations)
