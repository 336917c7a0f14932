"""Building mixtures, and training and evaluating on them."""

import pytest
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core import registry
from tasksuite.runs.mixture import build_mixture

SMALL_OPTIONS = {"train.val_episodes": 4, "train.bandit.tasks": 16, "learner.width": 16, "learner.layers": 1}
THREE_FAMILIES = "glyphs+sine-line+bandit"
RESUMED_OPTIONS = SMALL_OPTIONS | {"train.validate_every": 2, "family.bandit.shots": 4}


def test_single_family_is_a_mixture_with_the_options_of_the_family():
    mixture = build_mixture("line", shots=3)
    assert mixture.unwrap() == ts.family("line", shots=3)
    assert mixture.get_non_default_options() == {"shots": 3}


@pytest.mark.parametrize("key", ["weights", "line.shots"])
def test_single_family_refuses_the_options_of_a_mixture(key):
    assert not build_mixture("line").accepts_option(key)
    with pytest.raises(ts.UsageError, match="Unknown option"):
        build_mixture("line", **{key: 1})


@pytest.mark.parametrize(("name", "options"), [("line", {"shots": 3}), ("line+gp", {"gp.shots": 3, "weights": "1,2"})])
def test_name_and_options_rebuild_the_mixture(name, options):
    mixture = build_mixture(name, **options)
    assert build_mixture(mixture.name, **mixture.get_options()) == mixture


def test_images_are_converted_to_the_shape_of_the_first_member():
    mixture = build_mixture("glyphs+cifar-fs+line")
    assert [family.spec.inputs.shape for family in mixture.members] == [(1, 28, 28), (1, 28, 28), (1,)]


def test_step_sums_the_normalized_gradients_by_weight(monkeypatch):
    trainer = ts.Trainer("line+sinusoid", "maml", {"family.weights": "3,1", "family.line.amplitude": 100})
    applied_gradients = []
    monkeypatch.setattr(trainer.optimizer, "step", lambda gradient, *_: applied_gradients.append(gradient))
    trainer.step()
    line_gradient, sinusoid_gradient = (
        strategy.gradient_function(strategy.batch_source.get_batch(0))[:-1] for strategy in trainer.strategies
    )
    expected = 0.75 * line_gradient / line_gradient.norm() + 0.25 * sinusoid_gradient / sinusoid_gradient.norm()
    assert_close(applied_gradients[0], expected)


@pytest.fixture(scope="module")
def resumed_run_directory(tmp_path_factory):
    """A run that was interrupted at step 3 of 4, and then resumed."""
    directory = tmp_path_factory.mktemp("resumed")
    take_step = ts.Trainer.step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ts.Trainer, "step", lambda self: take_step(self) if self.steps < 3 else 1 / 0)
        ts.train(THREE_FAMILIES, "transformer", directory, steps=4, options=RESUMED_OPTIONS)
    return ts.train(THREE_FAMILIES, "transformer", directory, steps=4, options=RESUMED_OPTIONS).path


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(resumed_run_directory):
    expected = ts.train(THREE_FAMILIES, "transformer", steps=4, options=RESUMED_OPTIONS).learner.state_dict()
    assert_close(ts.load(resumed_run_directory).learner.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_run_is_evaluated_on_each_member(resumed_run_directory):
    rows = ts.evaluate(resumed_run_directory, episodes=5, ways=3).only("accuracy", "mse", "return")
    sizes = [(row.family, row.ways, row.shots) for row in rows]
    assert sizes == [("glyphs", 3, 1), ("sine-line", None, 5), ("bandit", 3, 4)]


def test_run_is_evaluated_on_a_held_out_family(resumed_run_directory):
    assert ts.evaluate(resumed_run_directory, "gp", episodes=5)[0].trained_on == THREE_FAMILIES


@pytest.mark.slow
def test_recurrent_learner_learns_regression_and_rewards_together():
    options = {"learner.width": 32, "train.bandit.tasks": 128, "train.val_episodes": 10}
    run = ts.train("line+bandit", "recurrent", steps=120, options=options)
    line, bandit = ts.evaluate(run, episodes=2000, all_metrics=True).only("score")
    assert line.mean > 0.7
    assert bandit.mean > 0.1


@pytest.mark.parametrize(
    ("name", "learner", "options", "message"),
    [
        ("line+bandit", "maml", {}, "no weights that can serve different spaces"),
        ("line+bandt", "rl2", {}, "Did you mean 'bandit'"),
        ("line+line", "rl2", {}, "each family once"),
        ("line+bandit", "rl2", {"family.weights": "1,2,3"}, "needs 2 numbers"),
        ("line+bandit", "rl2", {"family.lines.noise": 1}, "Did you mean 'line'"),
        ("line+bandit", "rl2", {"train.line.lr": 1}, "can differ only in"),
        ("line+bandit", "rl2", {"learner.line.width": 8}, "the same options"),
        ("line+gp", "rl2", {"learner.gp.width": 8}, "learner.width must be the same"),
        ("line+gp", "rl2", {"train.select": "nll"}, "takes no train.select"),
    ],
)
def test_invalid_mixture_is_refused(name, learner, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.Trainer(name, learner, options)


def test_plus_in_a_path_does_not_separate_members(tmp_path):
    file = tmp_path / "c++" / "mine.py"
    file.parent.mkdir()
    file.touch()
    assert registry.split_mixture_name(f"{file}:Mine") == [f"{file}:Mine"]
    assert registry.split_mixture_name(f"{tmp_path}/mine.py:Mine+line") == [f"{tmp_path}/mine.py:Mine", "line"]
    assert registry.split_mixture_name(f"line+{file}:Mine+bandit") == ["line", f"{file}:Mine", "bandit"]
