"""Workloads C, D, E and G, on Omniglot. EasyFSL reads tensors that are already in memory, its fastest case."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import networks
import torch
from benchmark import Benchmark, Workload
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

import tasksuite as ts
from tasksuite import spaces

EPISODE_COUNT = 10_000
OMNIGLOT = ts.family("omniglot", queries=15)
CPU_OPTIONS = {"train.device": "cpu"}
TRAIN_OPTIONS = CPU_OPTIONS | {
    "train.ways": 60,
    "train.queries": 5,
    "train.tasks": 1,
    "train.pool": 0,
    "train.optimiser": "adam",
    "learner.backbone": "conv4",
}


@cache
def get_feature_pool() -> ts.Pool:
    """Return a pool of random 64-dimensional vectors, with the classes and sizes of Omniglot's test split."""
    image_pool = OMNIGLOT.pool("test")
    return ts.Pool(torch.randn(len(image_pool.items), 64), image_pool.sizes, image_pool.names)


@dataclass(frozen=True)
class FeatureFamily(ts.PoolFamily):
    """Classification of stored feature vectors."""

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.values(64), spaces.Choice())

    def pool(self, split: str) -> ts.Pool:
        return get_feature_pool()


class InMemoryDataset(Dataset[tuple[Tensor, int]]):
    """The items of a pool, with the `get_labels` method that EasyFSL's sampler needs."""

    def __init__(self, pool: ts.Pool) -> None:
        item_indices = torch.arange(len(pool.items))
        self.items = pool.take(item_indices).unbind()
        self.labels = pool.get_class_indices(item_indices).tolist()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.items[index], self.labels[index]

    def get_labels(self) -> list[int]:
        return self.labels


def create_easyfsl_loader(pool: ts.Pool, episode_count: int, ways: int = 5, queries: int = 15) -> DataLoader[Any]:
    from easyfsl.samplers import TaskSampler

    dataset = InMemoryDataset(pool)
    # EasyFSL passes `data_source`, which torch's Sampler no longer accepts.
    with patch.object(Sampler, "__init__", lambda self, data_source=None: None):
        sampler = TaskSampler(dataset, n_way=ways, n_shot=1, n_query=queries, n_tasks=episode_count)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)


def prepare_step() -> Benchmark:
    return Benchmark(ts.Trainer("omniglot", "protonet", TRAIN_OPTIONS).step)


def prepare_pytorch_step() -> Benchmark:
    trainer = ts.Trainer("omniglot", "protonet", TRAIN_OPTIONS)
    support, query, key = trainer.strategies[0].batch_source.get_batch(0).rounds[0]
    images = torch.cat([support.x[0, support.y[0].argsort()], query.x[0]])
    network = networks.build_conv4()
    optimizer = torch.optim.Adam(network.parameters())

    def run_step() -> None:
        optimizer.zero_grad()
        prototypes, queries = network(images).split([60, 300])
        nn.functional.cross_entropy(-torch.cdist(queries, prototypes).square(), key.y[0]).backward()
        optimizer.step()

    return Benchmark(run_step)


def prepare_image_evaluation() -> Benchmark:
    """Every call embeds the test images again."""
    learner = ts.learner("protonet", OMNIGLOT)
    return Benchmark(lambda: ts.evaluate(learner, OMNIGLOT, episodes=EPISODE_COUNT, options=CPU_OPTIONS), EPISODE_COUNT)


def prepare_feature_evaluation() -> Benchmark:
    family = FeatureFamily(queries=15)
    options = CPU_OPTIONS | {"learner.backbone": "identity"}
    return Benchmark(lambda: ts.evaluate("protonet", family, episodes=EPISODE_COUNT, options=options), EPISODE_COUNT)


def prepare_easyfsl_evaluation(from_features: bool, queries: int = 15) -> Benchmark:
    """EasyFSL's cost per episode is constant, so it runs fewer episodes."""
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.utils import evaluate

    episode_count = 1000 if from_features else 40
    pool = get_feature_pool() if from_features else OMNIGLOT.pool("test")
    model = PrototypicalNetworks(None if from_features else networks.build_conv4())
    loader = create_easyfsl_loader(pool, episode_count, queries=queries)
    return Benchmark(lambda: evaluate(model, loader, device="cpu", use_tqdm=False), episode_count)


def prepare_sampling() -> Benchmark:
    def sample_episodes() -> None:
        for start in range(0, EPISODE_COUNT, 32):
            OMNIGLOT.episodes("test", range(start, min(start + 32, EPISODE_COUNT)))

    return Benchmark(sample_episodes, EPISODE_COUNT)


def prepare_easyfsl_sampling() -> Benchmark:
    loader = create_easyfsl_loader(OMNIGLOT.pool("test"), 1000)
    return Benchmark(lambda: sum(1 for _ in loader), 1000)


def prepare_grid_evaluation() -> Benchmark:
    """The backbone is the recipe's, which is larger than EasyFSL's Conv-4. Its weights do not affect the time."""
    learner = ts.learner("protonet", OMNIGLOT, {"backbone": "conv4-wide"})
    grid = {"ways": "2,5,10,20,40,60", "shots": "1,2,3,5,10"}
    return Benchmark(lambda: ts.evaluate(learner, "omniglot", options=CPU_OPTIONS, **grid))


def prepare_easyfsl_cell(queries: int) -> Benchmark:
    """The unit of work is one cell of 1,000 episodes."""
    function, episode_count = prepare_easyfsl_evaluation(from_features=False, queries=queries)
    return Benchmark(function, episode_count / 1000)


def list_workloads() -> Iterator[tuple[str, Workload]]:
    yield "C", Workload("ProtoNet step", {"tasksuite": prepare_step, "pytorch": prepare_pytorch_step})
    for source, prepare in {"images": prepare_image_evaluation, "features": prepare_feature_evaluation}.items():
        implementations = {"tasksuite": prepare, "easyfsl": partial(prepare_easyfsl_evaluation, source == "features")}
        yield f"D-{source}", Workload(f"ProtoNet evaluation from {source}, an episode", implementations)
    yield "E", Workload("Sampling an episode", {"tasksuite": prepare_sampling, "easyfsl": prepare_easyfsl_sampling})
    implementations = {
        "tasksuite": prepare_grid_evaluation,
        "easyfsl": partial(prepare_easyfsl_cell, queries=15),
        "easyfsl, 5 queries": partial(prepare_easyfsl_cell, queries=5),
    }
    yield "G", Workload("ProtoNet from images, 1,000 episodes a cell: our 30 cells, and EasyFSL's one", implementations)
