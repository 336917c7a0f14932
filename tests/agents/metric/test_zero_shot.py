from itertools import product

import numpy as np
import pytest
import torch

import tasksuite as ts
from tasksuite.protocol import get_base_family
from tasksuite.spaces import decode_texts

ATTRIBUTES = np.random.default_rng(0).normal(size=(60, 3))
ATTRIBUTE_ROWS = [f"Kind {index};{';'.join(map(str, row))}" for index, row in enumerate(ATTRIBUTES)]

COLOURS = ["red", "green", "blue", "black", "white", "pink"]
SHAPES = ["ball", "cube", "cone", "ring", "star", "bar"]
CLASS_NAMES = [f"{colour} {shape}" for colour, shape in product(COLOURS, SHAPES)]
# A one-hot colour followed by a one-hot shape, for each class name.
CLASS_FEATURES = torch.cat([torch.eye(6).repeat_interleave(6, 0), torch.eye(6).repeat(6, 1)], 1)


def write_attribute_table(path, rows):
    path.write_text("\n".join(["kind;a;b;c", *rows]))


def create_attribute_family(table_path):
    """Write the table, and return a zero-shot family whose inputs are a noisy linear map of its attributes."""
    write_attribute_table(table_path, ATTRIBUTE_ROWS)
    rng = np.random.default_rng(1)
    labels = np.arange(600) % 60
    x = ATTRIBUTES[labels] @ rng.normal(size=(3, 6)) + 0.1 * rng.normal(size=(600, 6))
    class_names = [f"kind {label}" for label in labels]
    return ts.family(x.astype(np.float32), label=class_names, descriptions=table_path, shots=0)


@pytest.mark.slow
def test_unseen_classes_are_recognised_from_attributes(tmp_path):
    family = create_attribute_family(tmp_path / "kinds.csv")
    run = ts.train(family, "zero-shot", steps=60, options={"learner.backbone": "identity", "train.lr": 0.03})
    assert ts.evaluate(run, episodes=100)[0].mean > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ATTRIBUTE_ROWS[1:], "does not describe"),
        (ATTRIBUTE_ROWS * 2, "second time"),
        ([*ATTRIBUTE_ROWS, "other;1;;2"], "lacks"),
    ],
)
def test_invalid_attribute_table_is_rejected(rows, message, tmp_path):
    family = create_attribute_family(tmp_path / "kinds.csv")
    write_attribute_table(tmp_path / "kinds.csv", rows)
    with pytest.raises(ts.UsageError, match=message):
        ts.family(family).validate_split("all")


@pytest.fixture(scope="module")
def run():
    """A zero-shot run whose descriptions are the class names."""
    noise = 0.05 * torch.randn(36 * 6, 12, generator=torch.Generator().manual_seed(0))
    family = ts.family(CLASS_FEATURES.repeat(6, 1) + noise, label=CLASS_NAMES * 6, descriptions="names", shots=0)
    return ts.train(family, "zero-shot", steps=40, options={"learner.backbone": "identity", "train.lr": 0.01})


@pytest.fixture(scope="module")
def unseen_names(run):
    return list(get_base_family(run.family).pool("test").names)


@pytest.fixture(scope="module")
def unseen_x(unseen_names):
    return CLASS_FEATURES[[CLASS_NAMES.index(name) for name in unseen_names]]


@pytest.mark.slow
def test_saved_predictor_classifies_from_class_names(run, unseen_names, unseen_x, tmp_path):
    predictor = ts.adapt(run, classes=",".join(unseen_names[1:]))
    predictor.describe([unseen_names[0], unseen_names[1].upper()]).save(tmp_path / "predictor")

    answers = ts.load_predictor(tmp_path / "predictor").predict(unseen_x)

    error_count = sum(answer.prediction != name for answer, name in zip(answers, unseen_names, strict=True))
    assert error_count <= 1
    assert set(answers[0].probabilities) == set(unseen_names)


def test_described_classes_combine_with_example_classes(run, unseen_names, unseen_x, tmp_path):
    table_path = tmp_path / "classes.csv"
    table_path.write_text(f"class,text\nfirst,{unseen_names[0]}\nsecond,{unseen_names[1]}\n")
    answers = ts.predict(run, (unseen_x[2:3], ["third"]), unseen_x[:3], classes=table_path)
    assert [answer.prediction for answer in answers] == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("class,size,notes\nfirst,1,checked\nsecond,2,checked\n", "both numbers and text"),
        ("size,Class,notes\n1,first,\n2,second,\n", "described by text"),
    ],
)
def test_text_run_rejects_numeric_descriptions(table, message, run, tmp_path):
    (tmp_path / "classes.csv").write_text(table)
    with pytest.raises(ts.UsageError, match=message):
        ts.adapt(run, classes=tmp_path / "classes.csv")


@pytest.mark.parametrize(("classes", "message"), [("missing.csv", "no table"), (" ,", "at least")])
def test_missing_descriptions_are_rejected(classes, message, run):
    with pytest.raises(ts.UsageError, match=message):
        ts.adapt(run, classes=classes)


def test_few_shot_learner_rejects_class_without_examples():
    with pytest.raises(ts.UsageError, match="needs examples"):
        ts.adapt("nearest", (CLASS_FEATURES[:7], CLASS_NAMES[:7]), classes=["other"])


def test_name_descriptions_match_their_ways():
    family = ts.family("glyphs", descriptions="names", shots=0)
    support, _, key = family.episodes("test", [3])
    base_family = get_base_family(family)
    pool = base_family.pool("test")
    class_indices = pool.get_class_indices(base_family.sample_indexed_episodes("test", [3]).query.x)[0]
    expected = [pool.names[index].replace("/", " ").replace("_", " ") for index in class_indices]
    assert decode_texts(support.descriptions[0, key.y[0]]) == expected
