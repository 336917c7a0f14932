import os
from concurrent.futures import BrokenExecutor

import pytest

import tasksuite as ts
from tasksuite.core import module_loader
from tasksuite.studies.worker_process import Worker


@pytest.mark.slow
def test_worker_refuses_edited_code_and_exits_with_its_parent(tmp_path):
    file = tmp_path / "learner.py"
    file.write_text("VALUE = 1")
    module_loader.load_module(file)
    file.write_text("VALUE = 2")
    worker = Worker(1, {file})
    try:
        with pytest.raises(ts.UsageError, match=r"learner\.py was edited while the study was running"):
            worker.submit(os.getpid).result()
        worker._connection.close()  # The operating system does this when the parent dies.
        with pytest.raises(BrokenExecutor):
            for _ in range(10_000):
                error = worker.submit(os.getpid).exception()
                if isinstance(error, BrokenExecutor):
                    raise error
    finally:
        worker.shut_down(kill=True)
