"""The encoders and heads that the learners share, each selected by the space that it reads or predicts.

Register one for a new space with `@default_encoder.register` or `@head_for.register`.
"""

from tasksuite.agents.networks import grids, pixel_head  # Importing them registers their networks.
from tasksuite.agents.networks.encoders import default_encoder
from tasksuite.agents.networks.heads import head_for

__all__ = ["default_encoder", "grids", "head_for", "pixel_head"]
