"""Workloads T: transductive evaluation from stored features, at 5 ways, 1 shot and 75 queries.

Both sides use EasyFSL's default hyperparameters, so they run the same number of steps. EasyFSL has no alpha-TIM, so its
TIM, whose step has the same cost, is the peer of `alpha-tim` too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from benchmark import Benchmark, Workload
from protonet_workloads import CPU_OPTIONS, create_easyfsl_loader

import tasksuite as ts
from tasksuite import spaces

CLASS_COUNT = 20
CLASS_SIZE = 100
FEATURE_COUNT = 512  # as a ResNet-18 has
LATENT_COUNT = 32
EPISODE_COUNT = 1000
EASYFSL_EPISODE_COUNT = 30  # Its cost per episode is constant.


class Method(NamedTuple):
    easyfsl_class: str
    options: dict[str, Any]


METHODS = {
    "tim": Method("TIM", {"learner.iterations": 50}),
    "alpha-tim": Method("TIM", {"learner.iterations": 50}),
    "laplacianshot": Method("LaplacianShot", {}),
    "pt-map": Method("PTMAP", {"learner.iterations": 10}),
}


@cache
def get_feature_pool() -> ts.Pool:
    """Return non-negative features with overlapping classes. The time of optimal transport depends on the overlap."""
    generator = torch.Generator().manual_seed(0)
    class_means = 0.8 * torch.randn(CLASS_COUNT, 1, LATENT_COUNT, generator=generator)
    latents = class_means + torch.randn(CLASS_COUNT, CLASS_SIZE, LATENT_COUNT, generator=generator)
    features = (latents.flatten(0, 1) @ torch.randn(LATENT_COUNT, FEATURE_COUNT, generator=generator)).relu()
    return ts.Pool(features, torch.full((CLASS_COUNT,), CLASS_SIZE), tuple(map(str, range(CLASS_COUNT))))


@dataclass(frozen=True)
class ClusterFamily(ts.PoolFamily):
    """Classification of the stored features."""

    @property
    def spec(self) -> ts.Spec:
        return ts.Spec(spaces.values(FEATURE_COUNT), spaces.Choice())

    def pool(self, split: str) -> ts.Pool:
        return get_feature_pool()


def prepare_evaluation(name: str) -> Benchmark:
    family = ClusterFamily(ways=5, shots=1, queries=15)
    options = CPU_OPTIONS | {"learner.backbone": "identity"} | METHODS[name].options
    return Benchmark(lambda: ts.evaluate(name, family, episodes=EPISODE_COUNT, options=options), EPISODE_COUNT)


def prepare_easyfsl_evaluation(name: str) -> Benchmark:
    from easyfsl import methods
    from easyfsl.utils import evaluate

    pool = get_feature_pool()
    # EasyFSL's PT-MAP normalizes before its power transform. Without a norm of 1 after it, its kernel underflows.
    model = getattr(methods, METHODS[name].easyfsl_class)(feature_normalization=1 if name == "pt-map" else 2)
    loader = create_easyfsl_loader(pool, EASYFSL_EPISODE_COUNT)
    return Benchmark(lambda: evaluate(model, loader, device="cpu", use_tqdm=False), EASYFSL_EPISODE_COUNT)


def list_workloads() -> Iterator[tuple[str, Workload]]:
    for name in METHODS:
        implementations = {
            "tasksuite": partial(prepare_evaluation, name),
            "easyfsl": partial(prepare_easyfsl_evaluation, name),
        }
        yield f"T-{name}", Workload(f"{name}: evaluation from features, an episode", implementations)
