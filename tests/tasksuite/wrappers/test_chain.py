import pytest

import tasksuite as ts
from tasksuite.checks import families as checks
from tasksuite.options import as_dict
from tasksuite.protocol import get_base_family
from tasksuite.protocol.metrics import ACCURACY, compute_task_scores
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.wrappers.chain import (
    accepts_option,
    apply_wrappers,
    get_family_options,
    get_wrapper_options,
    list_overridden_options,
    replace_base_family,
)
from tasksuite.wrappers.options import WRAPPER_CLASSES, WrapperOptions


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sinusoid", {"label_noise": 0.3, "input_noise": 0.2, "amplitude": 2, "input_range": 2, "shift": 1}),
        ("glyphs", {"input_noise": 0.1, "scale": 0.8, "shear": 0.3, "shift": 0.2, "image": "3x16x16"}),
    ],
)
def test_wrapped_episodes_are_valid_reproducible_and_nested(name, options):
    for check in (checks.check_spec_conformance, checks.check_reproducibility, checks.check_nested_sizes):
        check(ts.family(name, **options))


def test_default_option_removes_the_wrapper():
    assert ts.family(ts.family("glyphs", label_noise=0.2), label_noise=0) == ts.family("glyphs")


def test_each_wrapper_option_belongs_to_exactly_one_wrapper():
    names = [name for wrapper_class in WRAPPER_CLASSES for name in as_dict(wrapper_class.Options())]
    assert sorted(names) == sorted(as_dict(WrapperOptions()))


@pytest.mark.parametrize(
    "options",
    [
        WrapperOptions(label_noise=0.1, shift=0.1, image="1x8x8", active=2, pick="random"),
        WrapperOptions(generate=True, levels=4, judge=None),
        WrapperOptions(distractors=2, budget=3),
    ],
    ids=["chain", "generation", "disabled"],
)
def test_options_are_read_back_from_the_chain(options):
    assert get_wrapper_options(apply_wrappers(ts.family("glyphs"), options)) == options


def test_family_options_are_in_stored_order():
    family = ts.family("glyphs", levels=4, unlabelled=1, scale=0.5, shift=0.1, input_noise=0.1, label_noise=0.1)
    wrapper_names = ["label_noise", "input_noise", "shift", "scale", "unlabelled", "levels"]
    assert list(get_family_options(family)) == [*get_family_options(ts.family("glyphs")), *wrapper_names]


def test_disabled_default_wrapper_stays_disabled_when_rebuilt():
    family = ts.family(ts.family("polynomial", online=0), shots=3)
    assert get_family_options(family)["online"] == 0
    assert list_overridden_options(family) == ["shots", "online"]


def test_base_family_is_replaced_under_all_wrappers():
    family = replace_base_family(ts.family("line", amplitude=2, input_noise=0.1), ts.family("sinusoid"))
    assert family == ts.family("sinusoid", amplitude=2, input_noise=0.1)
    assert get_base_family(family) == ts.family("sinusoid")


def test_generation_accepts_only_input_options():
    family = ts.family("glyphs", generate=True)
    assert accepts_option(family, "shear")
    assert not accepts_option(family, "unlabelled")


def test_fast_path_scores_the_wrapped_episodes():
    family = ts.family("glyphs", label_noise=0.2, input_noise=0.3, shear=0.4)
    assert get_sampling_plan(family, "test") is not None
    transcript = ts.play(ts.learner("nearest", family), family.episodes("test", range(40)))
    expected = compute_task_scores(ACCURACY, transcript)
    assert ts.evaluate("nearest", family, episodes=40).scores[0].tolist() == expected.tolist()


def test_loaded_run_keeps_its_wrappers(tmp_path):
    options = {"family.label_noise": 0.2, "family.image": "1x16x16", "train.val_episodes": 2}
    run = ts.train("glyphs", "protonet", tmp_path, steps=1, options=options)
    assert ts.load(tmp_path).family == run.family == ts.family("glyphs", label_noise=0.2, image="1x16x16")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bandit", {"label_noise": 0.1}, "needs labelled classes or values"),
        ("sinusoid", {"shear": 0.1}, "needs images"),
        ("glyphs", {"amplitude": 2}, "needs numeric targets"),
        ("glyphs", {"label_noise": 20}, "is a probability"),
        ("glyphs", {"query_from": "line"}, "from a pool"),
        ("glyphs", {"label_nose": 0.1}, "Did you mean 'family.label_noise'"),
    ],
)
def test_inapplicable_wrapper_names_its_requirement(name, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.family(name, **options)
