"""Writes samples of the stored formats of the importable tasksuite: `python tests/format_samples.py tests/formats/N`.

Run it once for each new format. Samples that exist are never written again. Paths of data are stored under `/DATA`.
"""

import json
import os
import shutil
import sys
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file

import tasksuite as ts
from tasksuite.training.trainer import Trainer

DATA_PLACEHOLDER = "/DATA"
OPTIONS = {"learner.backbone": "identity", "train.val_episodes": 5, "train.compile": False}
TABLE_OPTIONS = OPTIONS | {"family.task": "site", "family.target": "yield"}
IMAGE_OPTIONS = OPTIONS | {"family.ways": 2, "family.queries": 2, "family.image_size": 4}
UNFINISHED_OPTIONS = OPTIONS | {"train.validate_every": 10}


def write_data(directory):
    """Write a table of numbers, categories, dates and empty cells, and class directories of 4 x 8 images."""
    rng = np.random.default_rng(0)
    lines = ["site;dose;soil;day;yield"]
    for index in range(240):
        dose = rng.normal()
        dose_cell = "" if index % 17 == 3 else f"{dose:.2f}"
        line = f"s{index // 20};{dose_cell};{'abc'[index % 3]};2020-03-{1 + index % 28:02};{dose + rng.normal():.2f}"
        lines.append(line.replace(".", ","))
    directory.mkdir(parents=True)
    (directory / "crops.csv").write_text("\n".join(lines))
    (directory / "support.csv").write_text("\n".join(lines[:16]))
    (directory / "query.csv").write_text("\n".join([lines[0], *lines[16:21]]))
    for class_index in range(12):
        colour = rng.integers(100, 156, 3)
        for image_index in range(4):
            path = directory / "photos" / f"class{class_index}" / f"{image_index}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + rng.integers(-99, 99, (8, 4, 3))).astype(np.uint8)).save(path)
    for class_name in ("class0", "class1"):
        shutil.copytree(directory / "photos" / class_name, directory / "support" / class_name)
    for path in directory.rglob("*"):
        os.utime(path, (1e9, 1e9))


def _replace_in_record(path, old_text, new_text):
    record = json.loads(path.read_text().replace(old_text, new_text))
    del record["checksum"]
    record["checksum"] = sha256(json.dumps(record).encode()).hexdigest()[:16]
    path.write_text(json.dumps(record))


def _replace_in_tensor_file(path, old_text, new_text):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
    metadata["note"] = metadata["note"].replace(old_text, new_text)
    digest = sha256(metadata["note"].encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    save_file(tensors, path, metadata | {"sha256": digest.hexdigest()})


def replace_paths(directory, old_path, new_path):
    """Replace a path in all stored files under `directory`, and update their checksums."""
    old_text, new_text = (json.dumps(str(path))[1:-1] for path in (old_path, new_path))
    for path in directory.rglob("*"):
        if path.name == "run.json":
            _replace_in_record(path, old_text, new_text)
        elif path.suffix == ".safetensors":
            _replace_in_tensor_file(path, old_text, new_text)
        elif path.suffix == ".toml":
            path.write_text(path.read_text().replace(old_text, new_text))


def predict_values(predictor, query):
    """Return each query's prediction, or for classes the probability of the first."""
    answers = predictor.predict(query)
    return [answer.probabilities["class0"] if answer.probabilities else answer.prediction for answer in answers]


def _write_run_and_predictor(directory, family, options, support, query):
    run = ts.train(family, "ridge", directory / "run", steps=5, options=options)
    (directory / "run/checkpoint.safetensors").unlink()
    predictor = ts.adapt(run, support)
    predictor.save(directory / "predictor.safetensors")
    means = [row.mean for row in ts.evaluate(run, episodes=10)]
    return {"means": means, "predictions": predict_values(predictor, query)}


def _write_table(directory, data):
    return _write_run_and_predictor(
        directory, data / "crops.csv", TABLE_OPTIONS, data / "support.csv", data / "query.csv"
    )


def _write_images(directory, data):
    return _write_run_and_predictor(directory, data / "photos", IMAGE_OPTIONS, data / "support", data / "photos/class2")


def _write_hausdorff(directory, data):
    predictor = ts.adapt("hausdorff", data / "support", options={"family.image_size": 4})
    predictor.save(directory / "predictor.safetensors")
    return {"predictions": predict_values(predictor, data / "photos/class2")}


def _write_study(directory, study):
    with patch("tasksuite.studies.report.render_files", return_value={}):
        results = ts.run(study | {"steps": 5, "episodes": 10, "adaptation": []}, directory / "study", workers=1).results
    return {"means": [row.mean for row in results]}


def _write_image_study(directory, data):
    return _write_study(directory, {"families": [str(data / "photos")], "learners": "ridge,hausdorff", **IMAGE_OPTIONS})


def _write_sweep_study(directory, data):
    return _write_study(
        directory, {"families": "line", "learners": "maml", "sweep": {"train.lr": [0.01, 0.1]}, **OPTIONS}
    )


def _write_unfinished(directory, data):
    take_step = Trainer.step

    def take_step_or_interrupt(trainer):
        if trainer.steps == 12:
            raise KeyboardInterrupt
        return take_step(trainer)

    try:
        with patch.object(Trainer, "step", take_step_or_interrupt):
            ts.train("line", "maml", directory / "run", steps=20, options=UNFINISHED_OPTIONS)
    except KeyboardInterrupt:
        return {"log": ts.train("line", "maml", steps=20, options=UNFINISHED_OPTIONS).log}


def _write_frozen(directory, data):
    ts.freeze("line", directory / "episodes.npz", episodes=2, options={"family.queries": 2})
    return {}


def _write_line_samples(directory):
    run = ts.train("line", "maml", directory / "run", steps=20, options=OPTIONS)
    predictor = ts.adapt(run, (np.array([[0.0], [2.0]]), np.array([0.5, 1.5])))
    predictor.save(directory / "predictor.safetensors")
    study = {"families": "line", "learners": "maml,nearest", "steps": 20, "episodes": 10, "adaptation": [], **OPTIONS}
    with patch("tasksuite.studies.report.render_files", return_value={}):
        results = ts.run(study, directory / "study", workers=1).results
    return {
        "run": ts.evaluate(run, episodes=10)[0].mean,
        "predictor": predictor.predict(np.ones((1, 1)))[0].prediction,
        "study": [row.mean for row in results.only("mse")],
    }


SAMPLES = {
    "table": _write_table,
    "images": _write_images,
    "hausdorff": _write_hausdorff,
    "image_study": _write_image_study,
    "sweep_study": _write_sweep_study,
    "unfinished": _write_unfinished,
    "frozen": _write_frozen,
}


def write_samples(output_directory):
    """Write each missing sample to a subdirectory, with the results that it gave in `expected.json`."""
    if not output_directory.exists():
        expected = _write_line_samples(output_directory)
        (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
    with TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory, "data").resolve()
        write_data(data_directory)
        for name, write_sample in SAMPLES.items():
            directory = output_directory / name
            if directory.exists():
                continue
            expected = write_sample(directory, data_directory)
            (directory / "expected.json").write_text(json.dumps(expected) + "\n")
            replace_paths(directory, data_directory, DATA_PLACEHOLDER)
    for lock_file in output_directory.rglob(".lock"):
        lock_file.unlink()


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
