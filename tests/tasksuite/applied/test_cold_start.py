"""The cold-start recommendation family."""

import json

import pandas as pd
import pytest

import tasksuite as ts

PREDICT = "predict logistic --family cold-start --set learner.backbone=identity --support cinema/ratings.csv --query"


@pytest.mark.slow
def test_users_and_items_are_held_out_and_support_precedes_queries(ratings_directory):
    family = ts.family("cold-start", data=ratings_directory)
    ratings = pd.read_csv(ratings_directory / "ratings.csv")
    ratings = ratings.assign(user=ratings.userId.astype(str)).sort_values(["user", "movieId"])
    users = {}
    query_items = {}
    support_items = set()
    for split in family.splits:
        support, query, _ = family.sample_indexed_episodes(split, range(200))
        supports = [ratings.iloc[family.pool(split).items[indices]] for indices in support.x]
        queries = [ratings.iloc[family.pool(split).items[indices]] for indices in query.x]
        for support_rows, query_rows in zip(supports, queries, strict=True):
            assert support_rows.timestamp.max() < query_rows.timestamp.min()
            assert set(support_rows.user) == set(query_rows.user)
        users[split] = set(pd.concat(queries).user)
        query_items[split] = set(pd.concat(queries).movieId)
        support_items |= set(pd.concat(supports).movieId)
    assert sum(map(len, users.values())) == len(set.union(*users.values()))
    assert query_items["test"].isdisjoint(support_items | query_items["train"] | query_items["val"])


@pytest.mark.slow
def test_family_passes_the_checks(ratings_directory):
    assert ts.check_family(ts.family("cold-start", data=ratings_directory))


def test_user_with_one_label_is_reported(ratings_directory):
    assert "one kind of rating, such as user 40" in ts.family("cold-start", data=ratings_directory).notes("train")[0]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["cnp", "maml", "protonet"])
def test_history_improves_auroc(ratings_directory, learner):
    family = ts.family("cold-start", data=ratings_directory)
    run = ts.train(family, learner, steps=10, options={"train.val_episodes": 8})
    with_history, without_history = ts.evaluate(run, shots=[20, 0], episodes=60).only("auroc")
    assert with_history.mean > 0.9
    assert without_history.mean < 0.75


def test_predict_answers_each_user_from_item_tags(ratings_directory, cli, tmp_path):
    (tmp_path / "new.csv").write_text("user,title,genres\n1,Laughs (2020),comedy\n2,Laughs (2020),comedy\n")
    status, output, _ = cli(f"{PREDICT} new.csv --json")
    assert status == 0
    assert [answer["prediction"] for answer in json.loads(output)] == ["liked", "disliked"]


def test_predict_refuses_a_single_user_with_one_label(ratings_directory, cli, tmp_path):
    (tmp_path / "new.csv").write_text("user,genres\n40,Drama\n")
    assert "of user 40 are all of the class 'liked'" in cli(f"{PREDICT} new.csv")[2]


def test_predict_warns_if_one_of_several_users_has_one_label(ratings_directory, cli, tmp_path):
    (tmp_path / "new.csv").write_text("user,genres\n40,Drama\n1,Drama\n")
    assert "such as user 40, have one verdict" in cli(f"{PREDICT} new.csv")[1]


def test_predict_looks_up_item_ids_in_the_sibling_table(ratings_directory, cli):
    (ratings_directory / "more.csv").write_text("userId,movieId\n1,5\n1,999\n")
    assert "line 3: the item 999 is not in" in cli(f"{PREDICT} cinema/more.csv")[2]
