import os
import subprocess
import sys

import pytest
import torch

from tasksuite.core.definition_hash import DefinitionHasher


def hash_source(source, call_count=0):
    """Returns the hash of `target`, which `source` defines as a notebook would."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    for _ in range(call_count):
        namespace["target"]()
    hasher = DefinitionHasher()
    hasher.update(namespace["target"])
    return hasher.digest.hexdigest()


SOURCES = {
    "constant": "def target(): return VALUE",
    "default": "def target(scale=VALUE): return scale",
    "global": "SCALE = VALUE\ndef target(): return [SCALE for _ in range(2)]",
    "closure": "def create(scale): return lambda: scale\ntarget = create(VALUE)",
    "helper": "def helper(): return VALUE\ndef target(): return helper()",
    "cached helper": "import functools\n@functools.cache\ndef helper(): return VALUE\ndef target(): return helper()",
    "no_grad helper": "import torch\n@torch.no_grad()\ndef helper(): return VALUE\ndef target(): return helper()",
    "partial": "import functools\nhelper = functools.partial(pow, VALUE)\ndef target(): return helper(2)",
    "array": "import numpy\nTABLE = numpy.zeros(9999)\nTABLE[5000] = VALUE\ndef target(): return TABLE",
    "tensor": "import torch\nTABLE = torch.tensor([VALUE]).bfloat16()\ndef target(): return TABLE",
    "data frame": "import pandas\nTABLE = pandas.DataFrame({'a': [VALUE], 'b': ['x']})\ndef target(): return TABLE",
    "set": "NAMES = {'a', 'b', 'c', 'VALUE'}\ndef target(): return NAMES",
    "namespace": "import argparse\nCONFIG = argparse.Namespace(scale=VALUE)\ndef target(): return CONFIG.scale",
    "instance": "class Config: pass\nCONFIG = Config()\nCONFIG.scale = VALUE\ndef target(): return CONFIG.scale",
    "class attribute": "class target:\n    scale = VALUE",
    "captured attribute": "class target:\n    a = VALUE\n    def get(self): a = self.a; return lambda: a",
    "tensor operand": "import torch\nOFFSET = torch.tensor(VALUE)\ndef target(x): return OFFSET.add(x)",
    "base class": "class Base:\n    @property\n    def scale(self): return VALUE\nclass target(Base): pass",
    "static method": "class target:\n    @staticmethod\n    def get_scale(): return VALUE",
    "options": "from dataclasses import *\nclass target:\n    @dataclass\n    class Options:\n        a: int = VALUE",
    "layer": "from torch import nn\ntarget = nn.Sequential(nn.Linear(1, 1), nn.LeakyReLU(VALUE))",
    "recursion": "def helper(n): return n and target(n - VALUE)\ndef target(n=0): return helper(n)",
}


@pytest.mark.parametrize("name", SOURCES)
def test_hash_changes_only_with_the_definition(name):
    first_hash, repeated_hash, changed_hash = (hash_source(SOURCES[name].replace("VALUE", value)) for value in "112")
    assert first_hash == repeated_hash != changed_hash


def test_hash_ignores_comments_and_unused_globals():
    source = SOURCES["helper"].replace("VALUE", "1")
    assert hash_source(source) == hash_source(f"# A comment.\nUNUSED = 3\n{source}")


@pytest.mark.parametrize(
    "source",
    [
        "CALLS = []\ndef target(): CALLS.append(1)",
        "CACHE = {}\ndef target(): CACHE[len(CACHE)] = 1",
        "COUNT = 0\ndef target():\n    global COUNT\n    COUNT += 1",
        "import numpy\nRNG = numpy.random.default_rng()\ndef target(): return RNG.normal()",
        "import threading\nLOCK = threading.Lock()\ndef target():\n    with LOCK: pass",
        "class target:\n    count = 0\n    def __init__(self): type(self).count += 1",
    ],
)
def test_hash_ignores_state_that_the_code_modifies(source):
    assert hash_source(source) == hash_source(source, call_count=2)


def test_weights_have_a_separate_hash():
    hashers = [DefinitionHasher(), DefinitionHasher()]
    for hasher in hashers:
        hasher.update(torch.nn.LSTM(2, 2))
    assert hashers[0].digest.digest() == hashers[1].digest.digest()
    assert hashers[0].weights_digest.digest() != hashers[1].weights_digest.digest()


@pytest.mark.slow
def test_hash_is_equal_in_another_process():
    sources = [source.replace("VALUE", "1") for source in SOURCES.values()]
    script = f"import runpy\nprint(*map(runpy.run_path({__file__!r})['hash_source'], {sources!r}))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == list(map(hash_source, sources))
