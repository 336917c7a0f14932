import inspect
from dataclasses import dataclass

from torch.testing import assert_close

import tasksuite as ts
from tasksuite.wrappers.base import FamilyWrapper
from tasksuite.wrappers.online import collect_rounds


class RepeatedRound:
    """An episode that plays one round twice."""

    def __init__(self, round_):
        self.round = round_
        self.remaining_count = 2

    def start(self):
        return self.round.start()

    def step(self, prediction, stream):
        self.remaining_count -= 1
        return ts.Step(self.round.key, self.round.start() if self.remaining_count else None)


@dataclass(frozen=True)
class RepeatedLine(ts.Family):
    spec = ts.family("line").spec

    def episodes(self, split, indices):
        return RepeatedRound(ts.family("line").episodes(split, indices))


def test_no_default_of_family_hides_the_base_implementation():
    public_names = {name for name in vars(ts.Family) if not name.startswith("_")}
    inherited_names = {
        name for name in public_names if inspect.getattr_static(FamilyWrapper, name) is vars(ts.Family)[name]
    }
    copied_fields = {"shots", "draw", "train_tasks"}
    assert inherited_names == copied_fields | {"dataset", "episodes", "find_unused_options", "get_split_info"}


def test_resizing_keeps_every_wrapper():
    options = {"label_noise": 0.1, "input_noise": 0.1, "unlabelled": 1}
    resized_family = ts.family("glyphs", **options).with_size(3, 2).with_options({"draw": 4})
    assert resized_family == ts.family("glyphs", ways=3, shots=2, draw=4, **options)
    assert (resized_family.size, resized_family.shots, resized_family.draw) == ((3, 2), 2, 4)


def test_every_round_of_a_multi_round_episode_is_transformed():
    rounds = collect_rounds(ts.family(RepeatedLine(), amplitude=2).episodes("test", range(3)))
    original = ts.family("line").episodes("test", range(3))
    expected = [(2 * original.support.y, 2 * original.key.y)] * 2
    assert_close([(round_.support.y, round_.key.y) for round_ in rounds], expected)
