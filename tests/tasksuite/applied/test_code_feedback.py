"""The code-feedback family."""

import numpy as np
import pandas as pd
import pytest
import torch

import tasksuite as ts
from tasksuite.agents.networks.code import describe_tokens
from tasksuite.spaces import decode_texts


@pytest.fixture
def wide_table(graded_programs, tmp_path):
    """One column for each rubric item. Each program also has a copy with a comment and a remark."""
    copies = graded_programs.assign(program=graded_programs.program + "  # mine", Remarks="late")
    pd.concat([graded_programs, copies]).to_csv(tmp_path / "wide.csv", index=False)
    return tmp_path / "wide.csv"


@pytest.mark.slow
@pytest.mark.parametrize(("fold", "question"), list(enumerate(["q1", "q2", "q3", "q10"])))
def test_fold_holds_out_one_question_with_a_task_per_rubric_item(wide_table, fold, question):
    family = ts.family("code-feedback", data=wide_table, fold=fold)
    test_pool = family.pool("test")
    train_pool = family.pool("train")
    assert list(test_pool.names) == [f"{question}: It has a loop", f"{question}: It prints"]
    assert len(test_pool.items) == 48
    assert not any(f"def f{question[1:]}(" in text for text in decode_texts(train_pool.items))
    assert {name.split(":")[0].split()[0] for name in train_pool.names} > {"cloze", "error"}


def test_input_starts_with_rubric_item_and_question(wide_table):
    pool = ts.family("code-feedback", data=wide_table, fold=3).pool("test")
    assert decode_texts(pool.items)[1].startswith("# It has a loop\n# q10\ndef f10")
    assert pool.tags["yes"][:2].tolist() == [False, True]


def test_long_table_equals_wide_table(graded_programs, wide_table, tmp_path):
    long_table = graded_programs.melt(["Question", "program"], var_name="rubric", value_name="mark")
    long_table.to_csv(tmp_path / "long.csv", index=False)
    long_pool = ts.family("code-feedback", data=tmp_path / "long.csv", fold=3).pool("test")
    assert torch.equal(long_pool.items, ts.family("code-feedback", data=wide_table, fold=3).pool("test").items)


@pytest.mark.slow
def test_family_passes_the_checks(wide_table):
    assert ts.check_family(ts.family("code-feedback", data=wide_table, fold=3))


@pytest.mark.slow
def test_predict_grades_programs_without_running_them(graded_programs, tmp_path):
    graded_programs.program = f"open({str(tmp_path / 'ran')!r}, 'w')\n" + graded_programs.program
    graded_programs.to_csv(tmp_path / "grades.csv", index=False)
    family = ts.family("code-feedback", data=tmp_path / "grades.csv")
    run = ts.train(family, "protonet", steps=4, options={"train.val_episodes": 8})
    queries = graded_programs[20:24].assign(**{"It has a loop": None, "It prints": None})
    answers = ts.predict(run, graded_programs[:20], queries)
    assert [answer.prediction == "met" for answer in answers] == [False, True, False, True, False, False, True, True]
    assert answers[7].input.endswith("It prints")
    assert not (tmp_path / "ran").exists()


def test_error_names_the_row_of_an_invalid_grade(graded_programs):
    grades = np.where(graded_programs.index == 3, "maybe", "1")
    with pytest.raises(ts.UsageError, match="row 3: 'It prints' is 'maybe'"):
        ts.adapt("nearest", graded_programs.astype(object).assign(**{"It prints": grades}), family="code-feedback")


@pytest.fixture
def question_directory(tmp_path):
    """One question in Refactory's layout. `fail/` has partial copies of the programs in `wrong/`."""
    directory = tmp_path / "data/question_1"
    for name, text in {"correct/a": "x = 1", "correct/b": "x=1  # b", "wrong/c": "x = 2", "fail/c": "x = 3"}.items():
        path = directory / f"code/{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (directory / "description.txt").write_text("Set\nx.")
    return directory


def test_refactory_layout_gives_only_correct_and_wrong_programs(question_directory, tmp_path):
    examples = ts.family("code-feedback").read(tmp_path, answered=True)
    assert examples.y.tolist() == [1, 1, 0]
    assert decode_texts(examples.x)[2] == "# The program is correct.\n# Set x.\nx = 2"


def test_query_for_a_rubric_item_without_support_is_refused(question_directory):
    queries = pd.DataFrame({"program": ["x = 1"], "It prints": [None]})
    with pytest.raises(ts.UsageError, match="'It prints', which has no examples"):
        ts.predict("nearest", question_directory, queries, family="code-feedback")


def test_tokens_are_invariant_to_renaming_but_not_to_an_undefined_name():
    template = "def f(a, b):\n    for c in a:\n        b += c\n    return {}"
    renamed = "def g(list, n):  # mine\n  for e in list:\n    n += e\n\n  return n"
    assert describe_tokens(template.format("b")) == describe_tokens(renamed)
    assert describe_tokens(template.format("d")) != describe_tokens(renamed)
