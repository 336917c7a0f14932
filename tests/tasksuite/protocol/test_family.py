import pickle
from dataclasses import dataclass

import pytest
import torch

import tasksuite as ts
from tasksuite.protocol import EpisodeSizeError


def test_family_has_at_most_16_public_members():
    assert len([name for name in dir(ts.Family) if not name.startswith("_")]) <= 16


@pytest.mark.parametrize(("split", "expected_task_count"), [("train", 7), ("test", 100)])
def test_train_tasks_repeats_training_tasks_with_new_data(split, expected_task_count):
    support = ts.family("line", train_tasks=7).episodes(split, range(100)).support
    coefficients = torch.linalg.lstsq(torch.cat([support.x, torch.ones_like(support.x)], -1), support.y).solution
    assert len(coefficients.round(decimals=2).unique(dim=0)) == expected_task_count
    assert len(support.x.unique(dim=0)) == 100


def test_split_info_has_neutral_defaults():
    info = ts.family("line").get_split_info("test")
    assert (info.excluded_classes, info.max_episodes, info.warnings) == ({}, None, ())
    assert (info.caveat, info.checksum) == ("", "")


def test_split_info_computes_only_the_requested_value():
    info = ts.family("glyphs", shots=100).get_split_info("test")
    assert info.caveat == ""
    with pytest.raises(EpisodeSizeError):
        _ = info.excluded_classes


@pytest.mark.parametrize("options", [{}, {"input_noise": 0.1}])
def test_documented_optional_members_have_defaults(options):
    family = ts.family("glyphs", **options)
    assert family.ceiling("test", [0]) is None
    assert family.strata("test", [0]) == {}
    assert family.notes("test") == ()
    assert family.paint(None, None) is False
    assert family.answers(None, None) is None
    assert family.suffix == ""


def test_solved_names_the_missing_method():
    with pytest.raises(ts.UsageError, match="Define solved"):
        ts.family("line").solved("test", [0])


def test_attribute_error_within_a_property_names_the_missing_attribute():
    @dataclass(frozen=True)
    class BrokenSpec(ts.Family):
        @property
        def spec(self):
            return self.misspelled_option

        def episodes(self, split, indices):
            raise NotImplementedError

    with pytest.raises(AttributeError, match="misspelled_option"):
        _ = BrokenSpec().spec


def test_episode_size_error_survives_pickling():
    error = pickle.loads(pickle.dumps(EpisodeSizeError("Too few classes.", "Lower the ways.")))
    assert (error.cause, error.remedy) == ("Too few classes.", "Lower the ways.")
    assert str(error) == "Too few classes. Lower the ways."
