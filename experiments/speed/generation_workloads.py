"""Workload I: sampling 8 Omniglot images from `attention`, with cached activations and with a full pass per pixel."""

from collections.abc import Iterator
from itertools import cycle, product
from typing import Any

import torch
from benchmark import Benchmark, Workload

import tasksuite as ts

SAMPLE_COUNT = 8
IMAGE_SIZE = 28


def create_distribution() -> tuple[Any, ts.Stream]:
    """Return an untrained learner's distribution over the query images of one task, and a stream to sample it."""
    family = ts.family("omniglot-generation", queries=SAMPLE_COUNT)
    with torch.no_grad():
        transcript = ts.play(ts.learner("attention", family, {"width": 48}).eval(), family.episodes("test", [0]))
    return transcript.predictions[0], ts.Stream.of("samples", torch.arange(SAMPLE_COUNT)[None])


def prepare_cached_sampling() -> Benchmark:
    distribution, stream = create_distribution()
    return Benchmark(lambda: distribution.sample(stream))


def prepare_full_passes() -> Benchmark:
    """A call samples one pixel, because the cost per pixel is constant."""
    distribution, stream = create_distribution()
    space = distribution.decoder.space
    positions = cycle(product(range(IMAGE_SIZE), repeat=2))
    noise = space.sample_noise(stream)
    images = torch.zeros(1, SAMPLE_COUNT, *space.shape, dtype=torch.uint8)

    @torch.no_grad()
    def sample_pixel() -> None:
        row, column = next(positions)
        outputs = distribution.compute_outputs(images)
        images[..., row, column] = space.select_pixels(outputs[:, :, row, column] + noise[:, :, row, column])

    return Benchmark(sample_pixel, 1 / IMAGE_SIZE**2)


def list_workloads() -> Iterator[tuple[str, Workload]]:
    implementations = {"tasksuite": prepare_cached_sampling, "a full pass a pixel": prepare_full_passes}
    yield "I", Workload("Sampling 8 images", implementations)
