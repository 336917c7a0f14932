"""Two processes train as one does. `torchrun` also executes this file, as each rank's script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core import atomic_io
from tasksuite.training import distributed

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"train.tasks": 4, "train.val_episodes": 2, "train.compile": False, "train.optimiser": "adam"}
BATCH_NORM_OPTIONS = {"learner.backbone": "conv4-thin", "family.ways": 3, "train.queries": 1}
RESUME_OPTIONS = FAST_OPTIONS | {"train.validate_every": 2}
CASES = {
    "several-tasks": ("sinusoid", "maml", {}),
    "one-task": ("sinusoid", "transformer", {"train.tasks": 1}),
    "subpool-with-batch-norm": ("glyphs", "protonet", BATCH_NORM_OPTIONS | {"train.pool": 5}),
    "chunks-with-batch-norm": ("glyphs", "matching", BATCH_NORM_OPTIONS | {"train.pool": 0, "train.chunk": 3}),
    "ppo": ("bandit", "rl2", {"train.tasks": 8, "train.epochs": 1, "train.minibatches": 1}),
    "trpo": ("navigation", "maml", {"family.horizon": 5, "train.shots": 2}),
}


def take_first_step(case):
    """Return tensors that show the step's effect.

    Adam's first moment is proportional to the gradient. Its normalized update would exaggerate rounding errors.
    """
    family, learner, case_options = CASES[case]
    options = FAST_OPTIONS | case_options
    if case == "trpo":
        del options["train.optimiser"]  # TRPO uses none.
    trainer = ts.Trainer(family, learner, options)
    loss = trainer.step()
    tensors = dict(trainer.learner.named_parameters() if case == "trpo" else trainer.learner.named_buffers())
    return tensors | {"loss": torch.tensor(loss), "gradient": trainer.optimizer.state["mean"]}


def train_until_interrupt(directory, interrupted_step):
    take_step = ts.Trainer.step

    def take_step_or_interrupt(trainer):
        if trainer.steps == interrupted_step:
            raise KeyboardInterrupt
        return take_step(trainer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ts.Trainer, "step", take_step_or_interrupt)
        ts.train("line", "maml", directory, steps=6, options=RESUME_OPTIONS)


class StopAtThirdStep(ts.Callback):
    def on_step(self, context, loss):
        assert distributed.get_rank() == 0
        if context.step == 3:
            context.request_stop()


def run_rank(directory):
    rank = distributed.get_rank()
    for case in CASES:
        atomic_io.save_tensors(directory / f"{case}-{rank}", take_first_step(case))
    # Rank 1 is given another directory, as on a machine without a shared disk.
    train_until_interrupt(directory / ("run" if rank == 0 else "rank-1-run"), interrupted_step=4)
    source = directory / f"stopped-{rank}"
    stopped_run = ts.train("line", "maml", source, steps=6, options=RESUME_OPTIONS, callbacks=[StopAtThirdStep()])
    extended_run = ts.train("line", "maml", steps=5, options=RESUME_OPTIONS, extend=source)
    (directory / f"steps-{rank}").write_text(f"{stopped_run.record.step} {extended_run.record.step}")
    local_indices = list(range(4))[distributed.get_local_slice(4)]
    (directory / f"indices-{rank}").write_text(str(local_indices))


@pytest.fixture(scope="module")
def rank_output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    train_until_interrupt(directory / "run", interrupted_step=2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port)]
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback_interface}
    subprocess.run([*launcher, *address, __file__, directory], check=True, env=environment, timeout=300)
    return directory


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_take_same_step_as_one(rank_output_directory, case):
    first, second = (atomic_io.load_tensors(rank_output_directory / f"{case}-{rank}")[0] for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, take_first_step(case), atol=1e-3 if case == "trpo" else 2e-5, rtol=1e-3)


def test_ranks_have_disjoint_slices(rank_output_directory):
    assert [(rank_output_directory / f"indices-{rank}").read_text() for rank in range(2)] == ["[0, 1]", "[2, 3]"]


def test_run_resumes_with_different_world_size(rank_output_directory):
    run_directory = rank_output_directory / "run"
    assert ts.load(run_directory).record.step == 4
    resumed = ts.train("line", "maml", run_directory, steps=6, options=RESUME_OPTIONS)
    expected = ts.train("line", "maml", steps=6, options=RESUME_OPTIONS)
    assert_close(resumed.learner.state_dict(), expected.learner.state_dict())


def test_all_ranks_stop_and_extend_together(rank_output_directory):
    assert [(rank_output_directory / f"steps-{rank}").read_text() for rank in range(2)] == ["3 5", "3 5"]


def test_only_first_rank_writes_files(rank_output_directory):
    assert not (rank_output_directory / "rank-1-run").exists()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
