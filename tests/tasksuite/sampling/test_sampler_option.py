from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tasksuite as ts
from tasksuite.core import registry
from tasksuite.runs.cache_keys import hash_family
from tasksuite.samplers import Dirichlet, Even, Sampler
from tasksuite.sampling.unit_ids import compute_unit_ids

SOURCE = """
from dataclasses import dataclass
import torch
import tasksuite as ts

@dataclass(frozen=True)
class FirstClasses(ts.samplers.Even):
    def sample_items(self, pool, task_stream, data_stream):
        class_indices = task_stream.distinct(self.ways, 8)
        offsets = data_stream.each(self.ways).distinct(self.items, pool.sizes[class_indices])
        return pool.starts[class_indices, None] + offsets
"""
REFERENCE = "first_classes.py:FirstClasses"
SHORT_TRAINING = {"train.val_episodes": 2, "train.tasks": 1, "train.ways": 3}


@pytest.fixture(autouse=True)
def sampler_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.TARGETS, "sampler", {})
    path = tmp_path / "first_classes.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture(params=["reference", "class", "registered"])
def sampler(request):
    if request.param == "class":
        return registry.load_reference(REFERENCE)
    if request.param == "registered":
        ts.register("sampler", "first", f"{registry.load_reference(REFERENCE).__module__}:FirstClasses")
        return "first"
    return REFERENCE


def test_each_form_selects_the_sampler(sampler):
    family = ts.family("glyphs", sampler=sampler, ways=3)
    query = family.sample_indexed_episodes("test", range(50)).query
    assert family.pool("test").get_class_indices(query.x).unique().tolist() == list(range(8))


def test_built_in_class_becomes_its_name():
    assert ts.family("glyphs", sampler=Dirichlet, concentration=1) == ts.family(
        "glyphs", sampler="dirichlet", concentration=1
    )


def test_sampling_units_are_the_classes_that_a_subclass_samples():
    family = ts.family("glyphs", sampler=REFERENCE)
    expected = compute_unit_ids(family.pool("test"))[:8]
    assert torch.equal(family.get_sampling_units("test", range(50)).unique(), expected.unique())


def test_cache_key_changes_with_the_code(sampler, sampler_file):
    family = ts.family("glyphs", sampler=sampler)
    original_key = hash_family(family, "test")
    sampler_file.write_text(SOURCE.replace("self.ways, 8", "self.ways, 10"))
    registry.load_reference(REFERENCE)
    assert hash_family(ts.family("glyphs", sampler=family.sampler if sampler == "first" else REFERENCE), "test") != (
        original_key
    )


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["reference", "class"], indirect=True)
def test_run_needs_the_trusted_file_and_detects_an_edit(sampler, sampler_file):
    ts.train(ts.family("glyphs", sampler=sampler), "protonet", steps=1, out="run", options=SHORT_TRAINING)
    with pytest.raises(ts.UsageError, match="--code"):
        ts.load("run")
    assert ts.load("run", code=sampler_file).warnings == ()
    moved_file = Path("moved", sampler_file.name)
    moved_file.parent.mkdir()
    moved_file.write_text(SOURCE.replace("self.ways, 8", "self.ways, 10"))
    sampler_file.unlink()
    assert "first_classes.py" in ts.load("run", code=moved_file).warnings[0]


@pytest.mark.slow
def test_run_with_a_local_class_loads_and_needs_the_class_to_sample():
    class LocalSampler(Even):
        pass

    ts.train(ts.family("glyphs", sampler=LocalSampler), "protonet", steps=1, out="run", options=SHORT_TRAINING)
    with pytest.raises(ts.UsageError, match="Pass it again"):
        ts.evaluate("run", episodes=2)
    assert ts.evaluate("run", episodes=2, options={"family.sampler": LocalSampler}).records()


class WithoutFields(Sampler):
    items = 2

    def sample_episodes(self, pool, task_stream, data_stream):
        raise NotImplementedError


@dataclass(frozen=True)
class WithoutWays(WithoutFields):
    shots: int


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("dirichelt", "dirichlet"),
        ("absent.py:Name", "There is no file"),
        ("first_classes.py:dataclass", "must be a subclass"),
        (3, "must be a subclass"),
        (Even(5, 1, 5), "got an instance"),
        (Sampler, "Define items and sample_episodes"),
        (WithoutFields, "keywords ways, shots and queries"),
        (WithoutWays, "keywords ways, shots and queries"),
    ],
)
def test_invalid_sampler_is_refused(value, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family("glyphs", sampler=value).validate_split("test")


def test_registered_name_cannot_replace_a_built_in_sampler():
    ts.register("sampler", "dirichlet", "package:Other")
    with pytest.raises(ts.UsageError, match="is built in"):
        ts.family("glyphs", sampler="dirichlet")
