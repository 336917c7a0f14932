"""Errors about a saved predictor's file."""

import pytest

import tasksuite as ts


@pytest.mark.parametrize("arguments", ["gone.safetensors", "gone.safetensors --support q.csv", "models/gone"])
def test_missing_predictor_file_is_named(cli, tmp_path, arguments):
    (tmp_path / "q.csv").write_text("x\n1\n")
    status, _, errors = cli(f"predict {arguments} --query q.csv")
    assert status == 2
    assert f"{arguments.split()[0]} is missing" in errors


def test_load_predictor_names_a_missing_file(tmp_path):
    with pytest.raises(ts.UsageError, match="gone is missing"):
        ts.load_predictor(tmp_path / "gone")
