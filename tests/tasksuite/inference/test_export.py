"""Exported programs reproduce `predict`, and need only PyTorch."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import tasksuite as ts

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"train.val_episodes": 2, "train.compile": False, "train.tasks": 2}
VECTORS = {"low": [np.zeros(2)], "high": [np.ones(2)]}
ISOLATED_SCRIPT = """
import json, sys
for name in ("tasksuite", "transformers", "timm", "torchvision", "einops"):
    sys.modules[name] = None  # Importing it then raises ImportError.
import torch
results = []
for path in sys.argv[1:]:
    extra_files = {"metadata.json": ""}
    program = torch.export.load(path, extra_files=extra_files).module()
    classes = json.loads(extra_files["metadata.json"])["classes"]
    results.append([dict(zip(classes, row)) for row in program(torch.load("images.pt")).tolist()])
print(json.dumps(results))
"""


class FlatteningBackbone(nn.Module):
    """Calls `len`, which specializes the batch size."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3 * 16 * 16, 8)

    def forward(self, x):
        return self.linear(x.reshape(len(x), -1))


class ValueBranchingBackbone(nn.Module):
    def forward(self, x):
        return x if x.abs().max() < 1e9 else -x


class ExportDependentBackbone(nn.Module):
    def forward(self, x):
        return x + 1 if torch.compiler.is_exporting() else x


@torch.library.custom_op("tasksuite_tests::double", mutates_args=())
def double_values(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double_values.register_fake(torch.empty_like)


class CustomOperatorBackbone(nn.Module):
    def forward(self, x):
        return double_values(x)


def load_program(path):
    extra_files = {"metadata.json": ""}
    program = torch.export.load(path, extra_files=extra_files).module()
    return program, json.loads(extra_files["metadata.json"])


def export_and_load(predictor, directory, **arguments):
    predictor.export(directory / "model.pt2", **arguments)
    return load_program(directory / "model.pt2")


def create_images(count, height=23, width=31):
    patches = torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(count))
    images = 255 * nn.functional.interpolate(patches, (height, width))
    return images.movedim(1, -1).to(torch.uint8).contiguous()


def convert_to_pillow(images):
    return [Image.fromarray(image.numpy()) for image in images]


def create_image_support(size=16):
    return {name: convert_to_pillow(create_images(count, size, size)) for name, count in [("héron", 2), ("yak", 3)]}


def assert_equal_probabilities(probabilities, metadata, answers):
    expected = [[answer.probabilities[name] for name in metadata["classes"]] for answer in answers]
    assert_close(probabilities, torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    import timm
    import transformers as hf

    root = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.Dinov2Model(hf.Dinov2Config(image_size=32, patch_size=8, **sizes)).save_pretrained(root / "hf")
        hf.BertModel(hf.BertConfig(vocab_size=6, **sizes)).save_pretrained(root / "bert")
        network = timm.create_model("test_resnet")
    processor = hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(root / "hf")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "tea", "pie"])}
    hf.BertTokenizer(vocab=vocabulary, model_max_length=12).save_pretrained(root / "bert")
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(network, root / "timm", safe_serialization=True)
    return root


def test_programs_reproduce_predict_where_tasksuite_cannot_be_imported(model_directory, tmp_path):
    support = create_image_support()
    predictors = {
        "maml.pt2": ts.adapt(ts.train("glyphs", "maml", steps=1, options=FAST_OPTIONS), support),
        "user.pt2": ts.adapt(
            "protonet", support, options={"learner.backbone": FlatteningBackbone().requires_grad_(False)}
        ),
        "hf.pt2": ts.adapt("logistic", support, options={"learner.backbone": f"hf:{model_directory / 'hf'}"}),
    }
    images = create_images(4)
    torch.save(images, tmp_path / "images.pt")
    for name, predictor in predictors.items():
        predictor.export(tmp_path / name)

    output = subprocess.check_output([sys.executable, "-c", ISOLATED_SCRIPT, *predictors], cwd=tmp_path)
    for rows, predictor in zip(json.loads(output), predictors.values(), strict=True):
        answers = predictor.predict(convert_to_pillow(images))
        assert rows == [pytest.approx(answer.probabilities, abs=1e-4) for answer in answers]


@pytest.mark.parametrize("learner", ["protonet", "relation", "ridge", "anil", "cnp", "transformer", "recurrent"])
def test_classifier_reproduces_predict(learner, tmp_path):
    run = ts.train("glyphs", learner, steps=1, options=FAST_OPTIONS | {"learner.backbone": "mlp"})
    predictor = ts.adapt(run, create_image_support())
    program, metadata = export_and_load(predictor, tmp_path)
    images = create_images(2)
    assert metadata["classes"] == ["héron", "yak"]
    assert_equal_probabilities(program(images), metadata, predictor.predict(convert_to_pillow(images)))


@pytest.mark.parametrize("learner", ["maml", "cnp", "ridge", "transformer"])
def test_regressor_reproduces_predict_for_selected_task(learner, patients, tmp_path):
    options = FAST_OPTIONS | {"family.task": "patient", "family.target": "score"}
    predictor = ts.adapt(ts.train(patients, learner, steps=1, options=options), patients[:48])
    program, metadata = export_and_load(predictor, tmp_path, task="p1")
    answers = predictor.predict(pd.DataFrame({"patient": "p1", "ward": ["b", "a"], "dose": [0.5, -1.0]}))
    mean, std = program(torch.tensor([[0.5, 1], [-1.0, 0]], dtype=torch.float64))
    assert metadata["targets"] == [{"name": "score", "unit": ""}]
    assert mean[:, 0].tolist() == pytest.approx([answer.prediction for answer in answers], abs=0.01)
    assert std[:, 0].tolist() == pytest.approx([answer.spread for answer in answers], abs=0.01)


@pytest.mark.parametrize(("hub", "size"), [("hf", (24, 24)), ("hf", (16, 40)), ("timm", (48, 48))])
def test_pretrained_backbone_reproduces_predict(hub, size, model_directory, tmp_path):
    support = {name: convert_to_pillow(create_images(count, *size)) for name, count in [("a", 1), ("b", 2)]}
    predictor = ts.adapt("protonet", support, options={"learner.backbone": f"{hub}:{model_directory / hub}"})
    program, metadata = export_and_load(predictor, tmp_path)
    images = create_images(3)
    assert_equal_probabilities(program(images), metadata, predictor.predict(convert_to_pillow(images)))


def test_ngram_backbone_takes_padded_bytes(tmp_path):
    support = {"tea": ["green tea"], "pie": ["apple pie"]}
    predictor = ts.adapt("protonet", support, options={"learner.backbone": "ngrams"})
    program, metadata = export_and_load(predictor, tmp_path)
    texts = ["Thé, or TEA", "pie"]
    x = torch.tensor([list(text.encode().ljust(40, b"\0")) for text in texts], dtype=torch.uint8)
    assert_equal_probabilities(program(x), metadata, predictor.predict(texts))


def test_program_refuses_invalid_tensors(tmp_path):
    program, _ = export_and_load(ts.adapt("nearest", VECTORS), tmp_path)
    with pytest.raises(RuntimeError, match="dtype"):
        program(torch.zeros(1, 2, dtype=torch.int64))
    with pytest.raises(AssertionError, match="size"):
        program(torch.zeros(1, 3))
    with pytest.raises(RuntimeError, match="must be finite"):
        program(torch.tensor([[0, torch.nan]]))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (ValueBranchingBackbone(), "cannot trace"),
        (ExportDependentBackbone(), "differs from predict"),
        (CustomOperatorBackbone(), "custom operator"),
    ],
)
def test_unexportable_backbone_is_refused_without_output(backbone, message, tmp_path, capfd):
    predictor = ts.adapt("protonet", VECTORS, options={"learner.backbone": backbone})
    expected = predictor.predict(np.ones(2))
    capfd.readouterr()
    with pytest.raises(ts.UsageError, match=message):
        predictor.export(tmp_path / "model.pt2")
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")
    assert predictor.predict(np.ones(2)) == expected


def test_pretrained_text_model_is_refused(model_directory, tmp_path):
    options = {"learner.backbone": f"hf:{model_directory / 'bert'}"}
    with pytest.raises(ts.UsageError, match="tokenizer"):
        ts.adapt("protonet", {"a": ["tea"], "b": ["pie"]}, options=options).export(tmp_path / "model.pt2")


@pytest.mark.parametrize(("task", "message"), [(None, "holds one task"), ("p9", "Unknown task 'p9'")])
def test_ambiguous_or_unknown_task_is_refused(task, message, patients, tmp_path):
    predictor = ts.adapt("nearest", patients[:48], options={"family.task": "patient", "family.target": "score"})
    with pytest.raises(ts.UsageError, match=message):
        predictor.export(tmp_path / "model.pt2", task)


def test_export_replaces_only_an_unmodified_export(tmp_path):
    path = tmp_path / "model.pt2"
    predictor = ts.adapt("nearest", VECTORS)
    predictor.export(path)
    predictor.add({"middle": [np.full(2, 0.5)]}).export(path)
    assert load_program(path)[1]["classes"] == ["high", "low", "middle"]

    torch.export.save(torch.export.load(path), path)
    content = path.read_bytes()
    with pytest.raises(ts.UsageError, match="not an unmodified output"):
        predictor.export(path)
    assert path.read_bytes() == content


def test_other_suffix_is_refused(tmp_path):
    with pytest.raises(ts.UsageError, match=r"must end in \.pt2"):
        ts.adapt("nearest", VECTORS).export(tmp_path / "model.onnx")


def test_archive_has_no_source_paths(tmp_path):
    ts.adapt("nearest", VECTORS).export(tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        assert [name for name in archive.namelist() if b".py" in archive.read(name)] == []


def test_command_refuses_existing_file_before_writing_other_outputs(cli, write_classes, tmp_path):
    write_classes("support", ["a", "b"], images=1)
    (tmp_path / "model.pt2").write_text("the user's file")
    status, _, errors = cli("predict nearest --support support --save model.safetensors --export model.pt2")
    assert status != 0
    assert "not an unmodified output" in errors
    assert not (tmp_path / "model.safetensors").exists()
