import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tasksuite import Stream

STREAMS = Stream.of("test", torch.arange(20_000))


def test_matches_the_published_splitmix64_sequence():
    keys = Stream(torch.tensor(1234567)).each(3).keys.numpy().astype(np.uint64)
    assert keys.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize(
    ("samples", "distribution"), [(STREAMS.uniform(-1, 3), stats.uniform(-1, 4)), (STREAMS.normal(), stats.norm())]
)
def test_samples_follow_their_distribution(samples, distribution):
    assert stats.kstest(samples.numpy(), distribution.cdf).pvalue > 0.001


def test_forked_and_adjacent_streams_are_uncorrelated():
    samples = [STREAMS.uniform(), STREAMS.fork("a").uniform(), *STREAMS.each(2).uniform().T, STREAMS.uniform().roll(1)]
    assert (torch.stack(samples).corrcoef() - torch.eye(5)).abs().max() < 0.03


@given(st.integers(0, 2**62), st.integers(1, 30), st.integers(0, 10**9))
def test_distinct_values_are_unique_in_range_and_prefix_stable(index, count, excess):
    stream = Stream.of("test", torch.tensor([index]))
    bound = count + excess
    values = stream.distinct(count, bound)[0].tolist()
    assert len(set(values)) == count and min(values) >= 0 and max(values) < bound
    assert stream.distinct(count // 2, bound)[0].tolist() == values[: count // 2]


def test_distinct_is_uniform_over_ordered_selections():
    _, counts = STREAMS.distinct(3, 5).unique(dim=0, return_counts=True)
    assert len(counts) == 60 and stats.chisquare(counts).pvalue > 0.001
