import json
import os
import subprocess
import sys

import pytest

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "orchard"
version = "1"

[project.entry-points."tasksuite.families"]
trees = "orchard:trees"
line = "orchard:trees"

[project.entry-points."tasksuite.learners"]
offset = "orchard:Offset"
rotten = "orchard_rot:Rotten"
"""
CODE = '''
import torch
import tasksuite as ts

def trees(rng):
    """Heights by age."""
    base = rng.normal()
    while True:
        yield rng.uniform(), base + rng.normal(0, 0.1)

class Offset(ts.FewShot):
    targets = (ts.spaces.Box,)

    def adapt(self, support):
        return (support.y - support.x[..., :1]).mean(1, keepdim=True)

    def answer(self, adapted, query):
        return ts.Normal.around(adapted + query.x[..., :1])
'''
SCRIPT = """
import json, tasksuite as ts
ts.train("trees", "offset", "run", steps=2, progress=False)
catalogue = ts.catalogue()
print(json.dumps([catalogue.families[-2:], catalogue.faults, ts.evaluate("run", episodes=50).records()[0]]))
"""


@pytest.mark.slow
def test_an_installed_package_adds_its_names_and_a_broken_one_harms_no_other(tmp_path):
    (source := tmp_path / "source/orchard").mkdir(parents=True)
    (source.parent / "pyproject.toml").write_text(PROJECT)
    (source / "__init__.py").write_text("from orchard.parts import Offset, trees")
    (source / "parts.py").write_text(CODE)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source.parent], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    families, faults, row = json.loads(
        subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)
    )
    assert [(each["name"], each["summary"]) for each in families] == [
        ("orchard.line", "Heights by age."),
        ("trees", "Heights by age."),
    ]
    assert len(faults) == 1 and "rotten cannot be loaded from orchard_rot" in faults[0]
    assert row["learner"] == "offset" and row["family"] in ("trees", "orchard.line") and row["mean"] < 0.1
