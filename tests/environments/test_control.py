import numpy as np
import pytest

import tasksuite as ts

pytestmark = pytest.mark.parametrize("system", ["cartpole", "pendulum"])


def sample_parameter_scales(**options):
    family = ts.family("control", **options)
    return family.get_episode_tasks("test", range(2000)) / family.create_simulator(1).default_parameters


def test_unit_spread_without_reversal_gives_default_parameters(system):
    np.testing.assert_allclose(sample_parameter_scales(system=system, spread=1, reversed=0), 1)


def test_default_spread_scales_by_up_to_two(system):
    scales = sample_parameter_scales(system=system)[:, :-1]
    assert (scales.min(), scales.max()) == pytest.approx((0.5, 2), abs=0.01)


def test_motor_is_reversed_in_half_of_tasks(system):
    assert (sample_parameter_scales(system=system)[:, -1] < 0).mean() == pytest.approx(0.5, abs=0.04)
