import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import tasksuite as ts

pytestmark = pytest.mark.usefixtures("skip_report")
ray = pytest.importorskip("ray")

BACKBONE_SOURCE = """
import os

from tasksuite.agents.networks.encoders import create_mlp_encoder

assert "RAY_JOB_ID" not in os.environ or "carried" in __file__
"""
LEARNER_SOURCE = """
import os
from pathlib import Path

import sibling_module
from tasksuite.agents.metric.protonet import ProtoNet


class CrashesOnce(ProtoNet):
    def __init__(self, spec, options):
        if "RAY_JOB_ID" in os.environ:
            assert "carried" in Path(sibling_module.__file__).parts
            if not sibling_module.CRASH_MARKER.exists():
                sibling_module.CRASH_MARKER.touch()
                os._exit(1)
        super().__init__(spec, options)
"""


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def cluster_address(monkeypatch):
    """A cluster of two one-core nodes on the loopback interface, each with a separate cache and no data."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this makes Ray use loopback.
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    with TemporaryDirectory() as directory:  # `tmp_path` is too long for the path of a Unix socket.
        # Without this file in $HOME, the head node queries the metadata addresses of cloud providers.
        Path(directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        head_flags = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={directory}"]
        node_flags = ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0"]
        command = [Path(sys.executable).with_name("ray"), "start", *node_flags, "--object-store-memory=200000000"]
        nodes = []
        try:
            for index, flags in enumerate((head_flags, [f"--address=127.0.0.1:{port}"])):
                variables = {"HOME": directory, "TASKSUITE_CACHE": f"{directory}/cache{index}", "TASKSUITE_DATA": ""}
                nodes.append(subprocess.Popen([*command, *flags], env=os.environ | variables, start_new_session=True))
                while not is_port_open(port):
                    assert nodes[0].poll() is None
                    time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            for node in reversed(nodes):
                os.killpg(node.pid, signal.SIGKILL)
                node.wait()


@pytest.mark.slow
def test_cluster_reproduces_local_results_despite_worker_crash(cluster_address, tmp_path, write_classes, monkeypatch):
    (tmp_path / "networks").mkdir()
    monkeypatch.chdir(tmp_path / "networks")  # The backbone's path is relative, and workers have another directory.
    Path("backbone.py").write_text(BACKBONE_SOURCE)
    (tmp_path / "learner.py").write_text(LEARNER_SOURCE)
    crash_marker = tmp_path / "crashed"
    (tmp_path / "sibling_module.py").write_text(f"from pathlib import Path\nCRASH_MARKER = Path({str(crash_marker)!r})")
    study = {
        "families": [str(write_classes(names=[f"class {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]))],
        "learners": [f"{tmp_path}/learner.py:CrashesOnce", "nearest"],
        "ways": [2],
        "steps": 2,
        "episodes": 10,
        "adaptation": [],
        "learner.backbone": "backbone.py:create_mlp_encoder",
        "train.val_episodes": 2,
        "family.ways": 2,
    }
    local = ts.run(study, tmp_path / "local", workers=1)
    remote = ts.run(study, tmp_path / "remote", ray=cluster_address)
    assert not remote.failures
    assert crash_marker.exists()
    assert len(local.results) > 2
    assert list(remote.results) == list(local.results)
    assert not any(b"carried" in path.read_bytes() for path in remote.path.rglob("*") if path.is_file())

    # For a larger grid, the stored run is sent to a worker and is not trained again.
    (record_path,) = remote.path.glob("runs/*/run.json")
    record_text = record_path.read_text()
    extended = ts.run(study | {"shots": [1, 2]}, remote.path, ray=cluster_address)
    assert not extended.failures
    assert record_path.read_text() == record_text
    assert list(extended.results) == list(ts.run(study | {"shots": [1, 2]}, local.path, workers=1).results)

    # A run that was trained remotely can be tested locally.
    assert not ts.run(study | {"shots": [3]}, remote.path, workers=1).failures
