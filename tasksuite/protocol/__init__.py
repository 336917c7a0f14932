"""The episode protocol: everything that passes between a family, the runner and a learner.

An episode is a batch of tasks, played in rounds. The learner observes evidence and answers a query. The episode
replies with more evidence for the learner, and with a key that only the runner sees.
"""

from tasksuite.protocol.family import Family, Given, Shown, Spec
from tasksuite.protocol.learner import Learner, Preprocessor
from tasksuite.protocol.messages import (
    EXPERT,
    PER_WAY_FIELDS,
    PROGRAM,
    Episode,
    Evidence,
    Indices,
    Key,
    PackedRounds,
    PrivilegedEpisode,
    Query,
    Round,
    SelectionEpisode,
    Step,
    concatenate_items,
    map_item_fields,
)

__all__ = [
    "EXPERT",
    "PER_WAY_FIELDS",
    "PROGRAM",
    "Episode",
    "Evidence",
    "Family",
    "Given",
    "Indices",
    "Key",
    "Learner",
    "PackedRounds",
    "Preprocessor",
    "PrivilegedEpisode",
    "Query",
    "Round",
    "SelectionEpisode",
    "Shown",
    "Spec",
    "Step",
    "concatenate_items",
    "map_item_fields",
]
