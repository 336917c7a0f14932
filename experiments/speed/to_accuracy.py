"""Measure time to accuracy on 5-way 1-shot Omniglot: `python experiments/speed/to_accuracy.py NAME [SEED]`.

An implementation has one thread, and is timed in CPU seconds from the start of its process, including compilation and
excluding evaluation. All are evaluated on the same test episodes. The peers follow the papers' recipes.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple

import networks
import torch
from filelock import FileLock
from protonet_workloads import create_easyfsl_loader
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import tasksuite as ts

RESULTS_PATH = Path(__file__).with_name("to_accuracy.json")
TIMEOUT_SECONDS = 3000
OMNIGLOT = ts.family("omniglot")
# After each training step, a training loop yields a function that returns the current test accuracy.
TrainingLoop = Iterator[Callable[[], float]]


class Goal(NamedTuple):
    """The accuracy to reach, on how many episodes, and the number of steps between evaluations."""

    accuracy: float
    episode_count: int
    evaluation_interval: int


PROTONET_GOAL = Goal(0.985, 2000, 200)
MAML_GOAL = Goal(0.95, 400, 50)


def build_strided_conv4() -> nn.Module:
    """Return the Omniglot network of Finn et al. 2017."""
    layers: list[nn.Module] = []
    for in_channels in (1, 64, 64, 64):
        layers += [nn.Conv2d(in_channels, 64, 3, 2, 1), nn.BatchNorm2d(64, track_running_stats=False), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def measure_accuracy(learner: ts.Learner, goal: Goal, **family_options: Any) -> float:
    family = ts.family("omniglot", **family_options)
    return ts.evaluate(learner, family, episodes=goal.episode_count, progress=False)[0].mean


def train_tasksuite(learner: str, goal: Goal, options: dict[str, Any], seed: int) -> TrainingLoop:
    trainer = ts.Trainer("omniglot", learner, options | {"train.seed": seed, "train.device": "cpu"})
    trainer.choose_mode()
    for _ in range(trainer.recipe.steps):
        trainer.step()
        yield partial(measure_accuracy, trainer.learner, goal, queries=options.get("family.queries", 5))


def train_easyfsl(seed: int) -> TrainingLoop:
    from easyfsl.methods import PrototypicalNetworks

    model = PrototypicalNetworks(networks.build_conv4())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2000, 0.5)
    loader = create_easyfsl_loader(OMNIGLOT.pool("train"), 10**6, ways=60, queries=5)
    for support_x, support_y, query_x, query_y, _ in loader:
        optimizer.zero_grad()
        model.process_support_set(support_x, support_y)
        cross_entropy(model(query_x), query_y).backward()
        optimizer.step()
        scheduler.step()
        yield lambda: measure_accuracy(ts.learner("protonet", OMNIGLOT, {"backbone": model.backbone}), PROTONET_GOAL)


def train_torchopt(seed: int) -> TrainingLoop:
    import torchopt

    family = ts.family("omniglot", queries=1)
    network = nn.Sequential(build_strided_conv4(), nn.Linear(64, 5))
    outer_optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    inner_optimizer = torchopt.MetaSGD(network, lr=0.4)

    def predict_tasks(split: str, indices: range, inner_steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the query logits after adaptation, and the query labels, of each task."""
        support, query, key = family.episodes(split, indices)
        initial_state = torchopt.extract_state_dict(network, by="reference")
        for support_x, support_y, query_x, query_y in zip(support.x, support.y, query.x, key.y, strict=True):
            for _ in range(inner_steps):
                inner_optimizer.step(cross_entropy(network(support_x), support_y))
            yield network(query_x), query_y
            torchopt.recover_state_dict(network, initial_state)

    def compute_accuracy() -> float:
        predictions = predict_tasks("test", range(MAML_GOAL.episode_count), inner_steps=3)
        return float(torch.cat([logits.argmax(1) == labels for logits, labels in predictions]).float().mean())

    for start in count(seed * 10**9, 32):
        outer_optimizer.zero_grad()
        for logits, labels in predict_tasks("train", range(start, start + 32), inner_steps=1):
            (cross_entropy(logits, labels) / 32).backward()
        outer_optimizer.step()
        yield compute_accuracy


PAPER_OPTIONS = {
    "train.pool": 0,
    "train.optimiser": "adam",
    "train.lr": 1e-3,
    "train.schedule": "constant",
    "train.weight_decay": 0,
    "train.steps": 60_000,
}
SNELL_OPTIONS = PAPER_OPTIONS | {"train.ways": 60, "train.queries": 5, "train.tasks": 1, "learner.backbone": "conv4"}
FINN_OPTIONS = PAPER_OPTIONS | {
    "family.queries": 1,
    "train.queries": 1,
    "train.ways": 5,
    "train.tasks": 32,
    "learner.backbone": build_strided_conv4(),
    "learner.head": "learned",
    "learner.max_ways": 5,
    "learner.head_lr": None,
    "learner.inner_steps": 1,
    "learner.test_steps": 3,
    "learner.inner_lr": 0.4,
    "learner.transductive": True,
}
IMPLEMENTATIONS: dict[str, tuple[Goal, Callable[[int], TrainingLoop]]] = {
    "protonet": (PROTONET_GOAL, partial(train_tasksuite, "protonet", PROTONET_GOAL, {"train.steps": 400})),
    "protonet-snell": (PROTONET_GOAL, partial(train_tasksuite, "protonet", PROTONET_GOAL, SNELL_OPTIONS)),
    "easyfsl": (PROTONET_GOAL, train_easyfsl),
    "maml": (MAML_GOAL, partial(train_tasksuite, "maml", MAML_GOAL, {"train.steps": 400})),
    "maml-finn": (MAML_GOAL, partial(train_tasksuite, "maml", MAML_GOAL, FINN_OPTIONS)),
    "torchopt": (MAML_GOAL, train_torchopt),
}


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and its finished children."""
    return sum(os.times()[:4])


def train_until_goal(name: str, seed: int) -> Iterator[dict[str, Any]]:
    """Yield the step count, training time and accuracy at each evaluation, until the goal or the timeout."""
    goal, train = IMPLEMENTATIONS[name]
    evaluation_seconds = 0.0
    torch.manual_seed(seed)
    for step, compute_accuracy in enumerate(train(seed), 1):
        if step % goal.evaluation_interval:
            continue
        training_seconds = get_cpu_seconds() - evaluation_seconds
        accuracy = compute_accuracy()
        yield {"steps": step, "seconds": round(training_seconds, 1), "accuracy": round(accuracy, 4)}
        if accuracy >= goal.accuracy or training_seconds > TIMEOUT_SECONDS:
            return
        evaluation_seconds = get_cpu_seconds() - training_seconds


def save_result(key: str, result: dict[str, Any]) -> None:
    with FileLock(Path(gettempdir(), "to_accuracy.lock")):  # Several measurements may run at once.
        results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
        results[key] = result
        RESULTS_PATH.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def main(name: str = "", seed: str = "0") -> None:
    if name not in IMPLEMENTATIONS:
        raise SystemExit(f"{__doc__}\nThe names are {', '.join(IMPLEMENTATIONS)}.")
    torch.set_num_threads(1)
    with TemporaryDirectory() as compiler_cache:
        # The compiler starts with an empty cache, and runs in this process so that its time is counted.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": compiler_cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        for result in train_until_goal(name, int(seed)):
            print(result, flush=True)
            save_result(f"{name}, seed {seed}", result)


if __name__ == "__main__":
    main(*sys.argv[1:])
