"""Warnings in place of refusals, for results of format 1."""

import numpy as np
import pandas as pd
import pytest

import tasksuite as ts
from tasksuite.families.leak_reporting import collect_leak_warnings
from tasksuite.families.user_data.family import UserDataFamily

TABLE = pd.DataFrame({"row": range(600), "x": np.random.default_rng(0).normal(size=600), "y": np.arange(600) // 20})


def test_leak_is_a_warning_only_while_collecting():
    with collect_leak_warnings() as warnings:
        ts.family(TABLE, label="y").pool("all")
    assert len(warnings) == 1
    assert "'row'" in warnings[0]
    with collect_leak_warnings(is_enabled=False), pytest.raises(ts.UsageError, match="'row'"):
        ts.family(TABLE, label="y").pool("all")


def test_table_of_a_format_1_run_opens_with_a_warning(tmp_path):
    path = tmp_path / "table.csv"
    TABLE.to_csv(path, index=False)
    metadata = ts.family(path, label="y", trusted="row").metadata.model_copy(update={"table_schema": None})
    assert "'row'" in " ".join(UserDataFamily(path=str(path), label="y", stored_metadata=metadata).notes("test"))
