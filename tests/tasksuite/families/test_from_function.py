"""Families written as functions, new kinds of target, and learners of two methods."""

import json
import pickle
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader

import tasksuite as ts
from tasksuite import spaces

TRAIN_OPTIONS = {"train.val_episodes": 20, "train.compile": False}


def sample_lines(rng, steepest=2, noise: float = 0.0):
    slope = rng.uniform(-steepest, steepest)
    while True:
        x = rng.uniform(-1, 1)
        yield x, slope * x + rng.normal(0, noise)


def sample_blobs(rng):
    centre = rng.normal(size=4) * 3
    while True:
        yield rng.normal(centre)


def sample_half_spaces(rng):
    direction = rng.normal(size=3)
    while True:
        x = rng.normal(size=3)
        yield x, "above" if x @ direction > 0 else "below"


@ts.tasks(inputs=spaces.tokens(12, 6))
def sample_motifs(rng):
    motif = rng.integers(12, size=4)
    while True:
        yield [*motif, *rng.permutation(12)[:2]]


def sample_sign_masks(rng):
    sign = rng.choice([-1, 1])
    scale = rng.uniform(0.9, 1.1)
    while True:
        x = rng.normal(size=(2, 2))
        yield scale * x, sign * x > 0


def sample_words(rng):
    word = "".join(rng.choice([*"abcdéfgh"], 7))
    for number in count():
        yield f"{word} {number}"


class IntegerTarget(ts.Target):
    """An integer target, whose main metric is minimized."""

    def __init__(self):
        super().__init__((1,), np.int64)

    def log_prob(self, outputs, y):
        return -(outputs - y).square().sum(2)

    def point(self, outputs):
        return outputs.round().long()

    def metrics(self):
        return (ts.Metric("miss", lambda answer, key: (answer.point() - key.y).abs()[..., 0], False),)


@ts.tasks(targets=IntegerTarget())
def sample_levels(rng):
    level = rng.uniform(3, 6)
    while True:
        yield rng.normal(size=2), int(level + rng.random())


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [sample_lines, sample_blobs, sample_half_spaces, sample_motifs, sample_sign_masks, sample_words, sample_levels],
)
def test_function_family_passes_the_checks_and_trains_after_pickling(function, tmp_path):
    report = ts.check_family(function)
    if not report:  # A motif has few distinct examples, so one can repeat.
        assert function is sample_motifs
        assert {failure.claim for failure in report.failures} == {"support and queries are disjoint"}
    family = pickle.loads(pickle.dumps(ts.family(function, shots=2)))
    run = ts.train(family, "transformer", steps=2, options=TRAIN_OPTIONS)
    ts.show(run, tmp_path / "a.png")
    assert ts.evaluate(run, episodes=2)[0].shots == 2


@pytest.mark.parametrize(
    ("function", "inputs", "targets"),
    [
        (sample_lines, spaces.values(1), spaces.values(1)),
        (sample_blobs, spaces.values(4), spaces.Choice()),
        (sample_half_spaces, spaces.values(3), spaces.Choice()),
        (sample_words, spaces.Text(), spaces.Choice()),
    ],
)
def test_spaces_are_inferred_from_the_examples(function, inputs, targets):
    assert ts.family(function).spec == ts.Spec(inputs, targets)


def test_boolean_array_targets_are_masks():
    assert ts.family(sample_sign_masks).spec.targets == ts.Mask(2, 2)


def test_default_ways_do_not_exceed_the_class_count():
    assert ts.family(sample_half_spaces).ways == 2


@pytest.mark.slow
@given(st.integers(0, 2**62), st.integers(0, 9), st.integers(1, 3))
def test_draw_preserves_the_task_under_function_options(index, shots, draw):
    original = ts.family(sample_lines, steepest="0.5", shots=shots).episodes("test", [index])
    redrawn = ts.family(sample_lines, steepest="0.5", shots=shots, draw=draw).episodes("test", [index])
    slopes = torch.cat([episode.key.y / episode.query.x for episode in (original, redrawn)], 1)
    assert slopes.std() < 1e-5
    assert slopes.abs().max() <= 0.5
    assert not torch.equal(original.query.x, redrawn.query.x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "name", "metric", "min_score"),
    [
        (sample_motifs, "protonet", "accuracy", 0.8),
        (sample_sign_masks, "transformer", "iou", 0.75),
        (sample_sign_masks, "maml", "iou", 0.6),
    ],
)
def test_tokens_and_masks_are_learned(function, name, metric, min_score):
    options = TRAIN_OPTIONS | {"train.lr": 0.01} | ({"learner.inner_lr": 0.5} if name == "maml" else {})
    run = ts.train(function, name, steps=30 if function is sample_motifs else 150, options=options)
    row = ts.evaluate(run, episodes=200)[0]
    assert row.metric == metric
    assert row.mean > min_score


ALL_MASKS = (torch.arange(16)[:, None] >> torch.arange(4) & 1).bool().view(1, 16, 2, 2)


@pytest.fixture
def mask_prediction():
    return ts.Mask(2, 2).prediction(torch.tensor([2.0, 1.0, -1.0, -3.0]).expand(1, 16, 4))


def test_mask_probabilities_sum_to_one(mask_prediction):
    assert mask_prediction.log_prob(ALL_MASKS).exp().sum() == pytest.approx(1)


def test_mask_iou_matches_its_definition(mask_prediction):
    ious = ts.Mask(2, 2).metrics()[0].score(mask_prediction, ts.Key(ALL_MASKS, None))
    assert ious[0, [0, 1, 3, 7]].tolist() == pytest.approx([0, 0.5, 1, 2 / 3])


def test_mask_samples_follow_the_probabilities(mask_prediction):
    samples = mask_prediction.sample(ts.Stream.of("a", torch.arange(16_000).view(1000, 16)))
    assert_close(samples.float().mean((0, 1)).flatten(), mask_prediction.outputs[0, 0].sigmoid(), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maml", "recurrent", "transformer"])
def test_general_learner_passes_the_checks_on_a_custom_target(name):
    assert ts.check_learner(name, [sample_levels])


@pytest.mark.slow
def test_study_ranks_by_a_custom_metric_that_is_minimized(tmp_path):
    outcome = ts.compare(
        sample_levels,
        "random,recurrent",
        tmp_path,
        steps=40,
        episodes=50,
        options=TRAIN_OPTIONS | {"train.lr": 0.02},
        workers=1,
    )
    assert [row[1] for row in outcome.leaderboards[0].rows] == ["recurrent", "random"]
    differences = (tmp_path / "differences.csv").read_text()
    assert "random,recurrent,miss" in differences
    assert differences.strip().endswith("worse")


def test_mutated_array_with_an_integer_first_target_is_a_regression():
    def sample_random_walk(rng):
        x = np.zeros(2)
        for step in count():
            x += rng.normal(size=2)
            yield x, float(x[0]) if step else 0

    support = ts.family(sample_random_walk).episodes("test", [0]).support
    assert torch.equal(support.x[..., :1], support.y)
    assert len(support.y.unique()) == 5


def sample_leaked_targets(rng):
    while True:
        y = rng.normal()
        yield [rng.normal(), 3 * y + 1], y


def sample_from_global_rng(rng):
    while True:
        yield np.random.rand(), 0.5


def sample_from_60_tasks(rng):
    task_rng = np.random.default_rng(rng.integers(60))
    while True:
        yield task_rng.normal(), task_rng.normal()


def sample_repeated_examples(rng):
    examples = rng.normal(size=(8, 2))
    while True:
        yield tuple(rng.choice(examples))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sample_leaked_targets, "Entry 1 of a query's input gives its target"),
        (sample_from_global_rng, "from the function's `rng`"),
        (sample_from_60_tasks, "can take the argument `split`"),
        (sample_repeated_examples, "without replacement"),
    ],
)
def test_check_reports_the_leak(function, message):
    report = ts.check_family(function)
    assert not report
    assert message in str(report)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda rng: (1.0, 2.0), {}, "yield its examples"),
        (lambda rng, size: [(1.0, 2.0)], {}, "a default for every option"),
        (lambda rng: [(1.0, 2.0)] * 3, {}, "ran out after 3"),
        (lambda rng: [(np.zeros(1 + index % 2), 2.0) for index in range(20)], {}, "the same shape"),
        (lambda rng, ceiling=1.0: [(1.0, 2.0)], {}, "cannot have an option called ceiling"),
        (sample_half_spaces, {"ways": 3}, "showed 2 classes"),
        (sample_lines, {"steepst": 1}, "Did you mean 'family.steepest'"),
        (sample_lines, {"noise": "loud"}, "cannot be 'loud'"),
    ],
)
def test_invalid_function_or_option_is_refused(function, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate("random", ts.family(function, **options))


USER_MODULE = """
import torch
import tasksuite as ts

def blobs(rng, spread=1.0):
    centre = rng.normal(size=4) * 3
    while True:
        yield rng.normal(centre, spread)

class Kernel(ts.FewShot):
    def adapt(self, support):
        return support.x, support.one_hot()

    def answer(self, adapted, query):
        x, labels = adapted
        shares = (query.x @ x.mT - x.square().sum(-1)[:, None] / 2).softmax(-1)
        return ts.Categorical.among((shares @ labels + 1e-6).log(), query.ways)
"""


@pytest.mark.slow
def test_commands_and_wrappers_work_from_a_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text(USER_MODULE)
    for command in (
        "check mine.py:blobs",
        "check mine.py:Kernel",
        "show mine.py:blobs --out a.png",
        "train mine.py:blobs mine.py:Kernel --out run --steps 60 --set train.val_episodes=5",
    ):
        assert cli(command)[0] == 0
    scores = [
        json.loads(cli(f"eval run --code mine.py --json --episodes 100 --set family.{option}")[1])[0]["mean"]
        for option in ("spread=0.5", "input_noise=5")
    ]
    assert scores[0] > 0.85 > 0.6 > scores[1]


@pytest.mark.slow
def test_traced_gradient_from_a_file_matches_the_eager_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(USER_MODULE)
    trainer = ts.Trainer("mine.py:blobs", "mine.py:Kernel")
    (strategy,) = trainer.strategies
    eager = strategy.gradient_function(strategy.batch_source.get_batch(0))
    trainer.mode = "traced"
    assert_close(strategy.gradient_function(strategy.batch_source.get_batch(0)), eager)
    assert trainer.mode == "traced"


@pytest.mark.slow
def test_study_with_workers_runs_from_a_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text(USER_MODULE)
    assert (
        cli("compare mine.py:blobs --learners mine.py:Kernel,nearest --out study --steps 2 --episodes 5 --workers 2")[0]
        == 0
    )


@pytest.mark.slow
def test_data_loader_workers_give_the_same_episodes(tmp_path, write_classes):
    (tmp_path / "mine.py").write_text(USER_MODULE)
    cases = [
        (ts.family(f"{tmp_path}/mine.py:blobs"), "spawn"),
        (ts.family(write_classes(), shot_ratio="1,2"), "fork"),
        (ts.family("line"), None),
    ]
    for family, start_method in cases:
        workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
        batches = list(DataLoader(family.dataset("train", 10), batch_size=4, **workers))
        assert len(batches) == 3
        assert isinstance(batches[1], ts.Round)
        assert_close(batches[1], family.episodes("train", range(4, 8)))


def test_interactive_family_has_no_dataset():
    with pytest.raises(ts.UsageError, match="play them"):
        ts.family("bandit").dataset("train", 1)
