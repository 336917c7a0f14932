"""The gradient of a batch under chunking, reduced precision, tracing and compilation."""

import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tasksuite as ts


def compute_gradient(family, learner, options):
    return ts.Trainer(family, learner, options).strategies[0].compute_gradient(0)


def take_steps(trainer, step_count):
    return [trainer.step() for _ in range(step_count)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task_count"), [("sinusoid", 7), ("bandit", 8)])
def test_chunked_gradient_equals_full_gradient(family, task_count):
    expected = compute_gradient(family, "maml", {"train.tasks": task_count, "train.chunk": task_count})
    assert_close(compute_gradient(family, "maml", {"train.tasks": task_count, "train.chunk": 3}), expected)


def test_chunked_gradient_of_subpool_equals_full_gradient():
    options = {"train.ways": 3, "train.pool": 4, "train.tasks": 4}
    full_gradient = compute_gradient("glyphs", "protonet", options | {"train.chunk": 4})
    chunked_gradient = compute_gradient("glyphs", "protonet", options | {"train.chunk": 3})
    assert_close(full_gradient, chunked_gradient, atol=1e-3, rtol=1e-3)


def test_bfloat16_is_rejected_without_embedding_network():
    with pytest.raises(ts.UsageError, match="embeds each item once"):
        ts.Trainer("sinusoid", "maml", {"train.precision": "bfloat16"})


def test_bfloat16_gradient_approximates_float32_gradient():
    options = {"train.pool": 10, "train.tasks": 4}
    float32_gradient = compute_gradient("glyphs", "protonet", options | {"train.precision": "float32"})
    bfloat16_gradient = compute_gradient("glyphs", "protonet", options | {"train.precision": "bfloat16"})
    assert not torch.equal(float32_gradient, bfloat16_gradient)
    assert torch.cosine_similarity(float32_gradient[:-1], bfloat16_gradient[:-1], 0) > 0.9


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Needs a C++ compiler.")
@pytest.mark.parametrize("family", ["sinusoid", "glyphs"])
def test_compiled_steps_match_eager_steps(family):
    options = {"learner.inner_steps": 1, "train.tasks": 8, "train.chunk": 2}
    if family == "glyphs":
        network = nn.Sequential(nn.Conv2d(1, 8, 3, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Tanh())
        options |= {"learner.backbone": network, "learner.head": "learned", "train.pool": 0, "train.ways": 3}
    eager = ts.Trainer(family, "maml", options | {"train.compile": False})
    compiled = ts.Trainer(family, "maml", options | {"train.compile": True})
    assert_close(
        compiled.strategies[0].compute_gradient(0), eager.strategies[0].compute_gradient(0), atol=1e-4, rtol=1e-3
    )
    assert compiled.mode == "compiled"
    assert take_steps(compiled, 5) == pytest.approx(take_steps(eager, 5), rel=1e-2)


@pytest.mark.slow
def test_missing_compiler_falls_back_to_traced_mode(capsys):
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}):
        run = ts.train("line", "maml", steps=3, options={"train.compile": True, "train.tasks": 3})
    assert "cannot be compiled" in capsys.readouterr().err
    assert run.record.mode == "traced"
    assert run.log == ts.train("line", "maml", steps=3, options={"train.compile": False, "train.tasks": 3}).log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "learner", "options"),
    [
        ("sinusoid", "fomaml", {}),
        ("glyphs", "maml", {"train.ways": 3, "train.pool": 3}),
        ("gp", "transformer", {"train.shots": "1,2", "learner.layers": 1}),
    ],
)
def test_traced_steps_equal_eager_steps(family, learner, options):
    eager = ts.Trainer(family, learner, options)
    traced = ts.Trainer(family, learner, options)
    traced.mode = "traced"
    assert take_steps(traced, 4) == pytest.approx(take_steps(eager, 4), rel=1e-4)
    assert traced.mode == "traced"


@pytest.mark.slow
def test_data_dependent_branch_falls_back_to_eager_mode(capsys):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.isfinite().all() else x.nan_to_num()

    trainer = ts.Trainer("line", "transformer", {"learner.backbone": Branching(), "train.compile": True})
    trainer.step()
    assert trainer.strategies[0].gradient_function.mode == "eager"
    assert "cannot be traced" in capsys.readouterr().err
