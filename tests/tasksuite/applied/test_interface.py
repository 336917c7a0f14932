"""The applied families use only the public interface, and work in a study."""

import ast
from pathlib import Path

import pytest

import tasksuite as ts
from tasksuite import applied

MAIN_METRICS = {"segmentation": "iou", "cold-start": "auroc", "code-feedback": "auroc", "melody": "nll"}


def list_imported_names(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return names


@pytest.mark.parametrize("path", sorted(Path(applied.__file__).parent.glob("*.py")), ids=lambda path: path.stem)
def test_module_imports_only_public_names(path):
    top_level_names = {name.split(".")[1] for name in list_imported_names(path) if name.startswith("tasksuite.")}
    assert top_level_names <= {*ts.__all__, "applied"}


@pytest.mark.slow
def test_study_compares_every_family_with_its_baselines(
    write_masked_images, ratings_directory, graded_programs, midi_directory, tmp_path
):
    graded_programs.to_csv(tmp_path / "grades.csv", index=False)
    variants = {
        "segmentation": {"family.data": str(write_masked_images()), "family.side": 16},
        "cold-start": {"family.data": str(ratings_directory)},
        "code-feedback": {"family.data": str(tmp_path / "grades.csv")},
        "melody": {"family.data": str(midi_directory), "family.queries": 1},
    }
    learners = ["foreground", "nearest", "random"]
    study = {"families": list(variants), "learners": learners, "variants": variants, "episodes": 3}
    outcome = ts.run(study, tmp_path / "study", workers=1)
    assert not outcome.failures
    assert {(row.family, row.metric) for row in outcome.results} > set(MAIN_METRICS.items())
    assert len(list(outcome.path.glob("figures/*sample-episode.png"))) == 4
