"""The built-in learners, grouped by how they adapt, and the networks that they share.

Each learner is imported on first use, as in `from tasksuite.agents import MAML`. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
