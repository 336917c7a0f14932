"""Meta-learning tasks and learners on one episode protocol. `__init__.pyi` lists the public names."""

from pathlib import Path

import lazy_loader

from tasksuite.core.terminal import configure_logging

# When installed, `agents` and `environments` are subpackages. In a checkout they are sibling directories.
if not Path(__file__).with_name("agents").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

configure_logging()

# Names are imported on first use, so that the command line starts without PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
