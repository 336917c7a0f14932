from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol import (
    ReadsFiles,
    get_base_family,
    get_capability,
    get_checksum,
    get_sampling_units,
    get_strata,
)
from tasksuite.protocol.capabilities import HasCeiling
from tasksuite.wrappers.amplitude import AmplitudeWrapper


@dataclass(frozen=True)
class SixLines(ts.Family):
    """Six distinct episodes, with several optional capabilities."""

    suffix = ".line"

    shots: int = 5

    @property
    def spec(self):
        return ts.family("line").spec

    def episodes(self, split, indices):
        return ts.family("line", shots=self.shots).episodes(split, torch.as_tensor(indices) % 6)

    def most_episodes(self, split):
        return 6

    def strata(self, split, indices):
        return {"first": torch.as_tensor(indices) % 6 == 0}

    def solved(self, split, indices):
        return self.episodes(split, indices), torch.as_tensor(indices)

    def read(self, source, answered):
        return f"read {source}"

    def written(self, examples):
        return b"line"

    @property
    def checksum(self):
        return "abc"


def test_missing_capability_is_none():
    assert get_capability(ts.family("line", input_noise=0.1), ReadsFiles) is None


def test_outermost_implementation_is_returned():
    family = ts.family("line", amplitude=2, input_noise=0.1)
    assert isinstance(get_capability(family, HasCeiling), AmplitudeWrapper)


def test_user_protocol_is_found_without_evaluating_its_property():
    @runtime_checkable
    class HasTable(Protocol):
        @property
        def table(self): ...

    @dataclass(frozen=True)
    class ExpensiveTable(SixLines):
        @property
        def table(self):
            raise AssertionError("The property was evaluated.")

    family = ts.family(ExpensiveTable, input_noise=0.1, amplitude=2)
    assert get_capability(family, HasTable) is get_base_family(family)


def test_split_capability_uses_the_resized_source():
    @dataclass(frozen=True)
    class ReportsShots(SixLines):
        def strata(self, split, indices):
            return {f"{self.shots} shots": torch.ones(len(indices), dtype=torch.bool)}

    assert list(get_strata(ts.family(ReportsShots, online=4, input_noise=0.1), "test", [0])) == ["0 shots"]


@pytest.mark.parametrize("options", [{"input_noise": 1e-6}, {"amplitude": 2}, {"label_noise": 1e-6}])
def test_wrapped_evaluation_keeps_the_episode_limit_and_strata(options):
    results = ts.evaluate("mean", ts.family(SixLines, **options), episodes=100)
    assert {row.metric: row.episodes for row in results} == {"mse": 6, "nll": 6, "mse@first": 1}


def test_wrapper_keeps_file_capabilities():
    family = ts.family(SixLines, input_noise=0.1)
    assert get_capability(family, ReadsFiles) == SixLines()
    assert (family.suffix, family.written(None), get_checksum(family)) == (".line", b"line", "abc")
    assert family.read("a.line", answered=True) == "read a.line"


def test_solved_returns_transformed_episodes():
    episode, programs = ts.family(SixLines, amplitude=3).solved("test", [4, 5])
    assert_close(episode.key.y, 3 * SixLines().episodes("test", [4, 5]).key.y)
    assert programs.tolist() == [4, 5]


@pytest.mark.parametrize(
    "options", [{"input_noise": 0.1}, {"query_from": "glyphs"}, {"unlabelled": 2}, {"active": 2}, {"online": 10}]
)
def test_sampling_units_are_those_of_the_base_family(options):
    expected = get_sampling_units(ts.family("glyphs"), "test", range(3))
    assert_close(get_sampling_units(ts.family("glyphs", **options), "test", range(3)), expected)
