"""Workloads H: a linear model fitted to each episode's stored features, 5-way 5-shot with 15 queries per class."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from benchmark import Benchmark, Workload

import tasksuite as ts


def create_family() -> ts.Family:
    """Return random classes of 384-dimensional features, with the norm that a pretrained backbone gives."""
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(20), 100)
    features = generator.normal(size=(20, 384))[labels] + 1.5 * generator.normal(size=(len(labels), 384))
    return ts.family(3 * features / np.linalg.norm(features, axis=1, keepdims=True), label=labels, shots=5, queries=15)


def prepare_tasksuite(learner: str) -> Benchmark:
    family = create_family()
    options = {"learner.backbone": "identity", "train.device": "cpu"}
    return Benchmark(lambda: ts.evaluate(learner, family, split="all", episodes=1000, options=options), 1000)


def prepare_scikit_learn(learner: str) -> Benchmark:
    """The penalties are the same as ours, and the episodes are sampled in advance."""
    from sklearn.linear_model import LogisticRegression, RidgeClassifier

    model = LogisticRegression(alpha=0.1) if learner == "logistic" else RidgeClassifier(10)
    support, query, key = create_family().episodes("all", range(50))
    episodes = list(zip(support.x.numpy(), support.y.numpy(), query.x.numpy(), key.y.numpy(), strict=True))

    def score_episodes() -> None:
        for support_x, support_y, query_x, query_y in episodes:
            model.fit(support_x, support_y).score(query_x, query_y)

    return Benchmark(score_episodes, len(episodes))


def list_workloads() -> Iterator[tuple[str, Workload]]:
    for name in ("ridge", "logistic"):
        implementations = {
            "tasksuite": partial(prepare_tasksuite, name),
            "scikit-learn": partial(prepare_scikit_learn, name),
        }
        yield f"H-{name}", Workload(f"{name} from features, an episode", implementations)
