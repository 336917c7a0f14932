"""Pretrained backbones, on tiny local models with random weights in each library's own format."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from torch.testing import assert_close

import tasksuite as ts
from tasksuite import spaces
from tasksuite.agents.networks import hubs, pretrained
from tasksuite.agents.networks.image_transforms import wrap_image_processor
from tasksuite.protocol.runner import create_embed_function

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CROP = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
WORDS = [f"w{index}" for index in range(60)]
TEXTS = [f"w{index % 15} w{index % 15 + 15} " + f"w{30 + index // 15} " * (1 + index % 4) for index in range(150)]
FAST_TRAINING = {"train.val_episodes": 2, "train.compile": False}


def save_random_bert(directory):
    hf.BertModel(hf.BertConfig(vocab_size=64, **SIZES)).save_pretrained(directory)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_random_bert(root / "bert")
        hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES)).save_pretrained(root / "vit")
        network = timm.create_model("test_resnet")
        torch.save(torchvision.models.shufflenet_v2_x0_5().state_dict(), root / "shufflenet.pth")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    hf.BertTokenizer(vocab=vocabulary, model_max_length=12).save_pretrained(root / "bert")
    hf.BitImageProcessor(**CROP, image_mean=[0.1, 0.2, 0.3]).save_pretrained(root / "vit")
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(network, root / "timm", safe_serialization=True)
    return root


@pytest.fixture
def text_family():
    return ts.family(TEXTS, label=np.arange(150) % 15)


@torch.no_grad()
def compute_features(family, backbone, x, **options):
    return create_embed_function(ts.learner("protonet", family, {"backbone": backbone, **options}).eval())(x)


def normalize_features(vectors):
    return pretrained.FEATURE_NORM * torch.nn.functional.normalize(vectors.detach(), dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("hub", ["hf", "timm", "torchvision"])
def test_image_features_equal_those_of_the_library(hub, model_directory, write_classes, tmp_path, monkeypatch):
    root = write_classes(names="a", images=2, size=(40, 40))
    images = [Image.open(file) for file in sorted(root.glob("a/*"))]
    if hub == "hf":  # A classifier's checkpoint has no pooler, whose output would be random.
        name = model_directory / "vit"
        inputs = hf.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
        expected = hf.ViTForImageClassification.from_pretrained(name).vit(**inputs).last_hidden_state[:, 0]
    elif hub == "timm":
        name = model_directory / "timm"
        network = timm.create_model(f"local-dir:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        expected = network.forward_features(torch.stack(list(map(transform, images)))).mean((2, 3))
    else:
        name = "shufflenet_v2_x0_5"
        weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        (tmp_path / "hub/checkpoints").mkdir(parents=True)
        (tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]).symlink_to(model_directory / "shufflenet.pth")
        network = torchvision.models.shufflenet_v2_x0_5(weights=weights).eval()
        network.fc = torch.nn.Identity()
        expected = network(torch.stack(list(map(weights.transforms(resize_size=224), images))))
    family = ts.family(root)
    x = family.pool("all").take(torch.arange(2))
    for finetune in (False, True):
        assert_close(compute_features(family, f"{hub}:{name}", x, finetune=finetune), normalize_features(expected))


def test_dinov2_features_are_the_inputs_of_its_classifier():
    model = hf.Dinov2ForImageClassification(hf.Dinov2Config(image_size=16, patch_size=8, **SIZES)).eval()
    model.classifier = torch.nn.Identity()
    pixels = torch.linspace(0, 1, 768).view(1, 3, 16, 16)
    assert_close(hubs.ImageModel(model.dinov2, paired=False, pooled=True)(pixels), model(pixels).logits)


@pytest.mark.parametrize(
    "create_processor",
    [lambda: hf.BitImageProcessor(**CROP), lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.7)],
    ids=["crop size", "crop fraction"],
)
def test_image_smaller_than_the_model_input_is_not_cropped(create_processor):
    small = torch.ones(1, 3, 14, 14)
    large = torch.ones(1, 3, 28, 28)
    small[..., 0] = large[..., :2] = 0  # A crop removes this black border.
    uncropped, cropped = map(wrap_image_processor(create_processor()), (small, large))
    assert uncropped.shape == cropped.shape == (1, 3, 16, 16)
    assert uncropped.min() < -0.8
    assert cropped.min() > 0.5


def test_text_features_use_the_configured_pooling_and_ignore_padding(model_directory, text_family, tmp_path):
    model = hf.AutoModel.from_pretrained(model_directory / "bert")
    tokenizer = hf.AutoTokenizer.from_pretrained(model_directory / "bert")
    texts = ["w1", "w2 w3 é w4", "w5 " * 30, ""]
    states = [model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0] for text in texts]
    x = spaces.encode_texts(texts, 100)
    mean_pooled = torch.stack([state.mean(0) for state in states])
    assert_close(compute_features(text_family, f"hf:{model_directory}/bert", x), normalize_features(mean_pooled))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    class_tokens = torch.stack([state[0] for state in states])
    assert_close(compute_features(text_family, f"hf:{tmp_path}", x), normalize_features(class_tokens))


def test_only_uncached_items_are_embedded(model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path))
    batch_sizes = []
    compute_feature_bytes = pretrained._compute_feature_bytes

    def record_batch_size(source, x):
        batch_sizes.append(len(x))
        return compute_feature_bytes(source, x)

    monkeypatch.setattr(pretrained, "_compute_feature_bytes", record_batch_size)

    def evaluate_texts(texts):
        """Return the accuracy, and the number of items that the model embedded."""
        batch_sizes.clear()
        family = ts.family(texts, label=np.arange(len(texts)) % 15)
        options = {"learner.backbone": f"hf:{model_directory}/bert"}
        return ts.evaluate("protonet", family, split="all", episodes=100, options=options)[0].mean, sum(batch_sizes)

    accuracy, embedded_count = evaluate_texts(TEXTS)
    assert accuracy > 0.3
    assert embedded_count == 151
    assert evaluate_texts(TEXTS) == (accuracy, 0)
    assert evaluate_texts([*TEXTS, "w0 " * 50])[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ridge", "logistic", "maml", "transformer"])
def test_run_on_frozen_features_stores_no_pretrained_weight(name, model_directory, text_family, tmp_path):
    backbone = f"hf:{model_directory}/bert"
    run = ts.train(text_family, name, tmp_path, steps=2, options=FAST_TRAINING | {"learner.backbone": backbone})
    assert not any("word_embeddings" in key for key in run.learner.state_dict())
    assert ts.evaluate(tmp_path, text_family, episodes=5)[0].mean == ts.evaluate(run, episodes=5)[0].mean
    assert ts.check_learner(name, [text_family], {"backbone": backbone})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [("protonet", "hf:{}/bert"), ("maml", "hf:{}/bert"), ("protonet", "timm:{}/timm"), ("fomaml", "timm:{}/timm")],
)
def test_fine_tuning_changes_weights_but_not_statistics_or_cached_model(
    name, template, model_directory, text_family, write_classes, tmp_path
):
    family = text_family if "bert" in template else ts.family(write_classes())
    backbone = template.format(model_directory)
    x = family.episodes("test", [0]).query.x[0]
    initial_features = compute_features(family, backbone, x)
    initial_weights = ts.learner(name, family, {"backbone": backbone, "finetune": True}).state_dict()
    options = FAST_TRAINING | {"learner.backbone": backbone, "learner.finetune": True}
    ts.train(family, name, tmp_path / "run", steps=2, options=options)
    weights = ts.load(tmp_path / "run").learner.state_dict()
    changed_keys = [key for key, tensor in weights.items() if not torch.equal(tensor, initial_weights[key])]
    assert len(changed_keys) > 10
    assert not any("running" in key for key in changed_keys)
    assert_close(compute_features(family, backbone, x, finetune=True), initial_features)


@pytest.mark.slow
def test_predictor_opens_in_a_new_process_without_loading_the_model(model_directory, tmp_path):
    support = {"odd": ["w1 w3", "w3 w5"], "even": ["w2 w4", "w4 w6"]}
    predictor = ts.adapt("logistic", support, options={"learner.backbone": f"hf:{model_directory}/bert"})
    predictor.save(tmp_path / "saved")
    expected = predictor.predict(["w3 w1", "w6 w4"])
    script = (
        "import sys, tasksuite as ts\n"
        f"answers = ts.load_predictor(r'{tmp_path}/saved').predict(['w3 w1', 'w6 w4'])\n"
        "print(answers.to_csv(), 'transformers' in sys.modules)"
    )
    assert [answer.prediction for answer in expected] == ["odd", "even"]
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{expected.to_csv()} False\n"


def test_model_directory_may_move_but_not_change(model_directory, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(model_directory / "bert", tmp_path / name)
    predictor = ts.adapt("protonet", {"a": ["w1"], "b": ["w2"]}, options={"learner.backbone": f"hf:{tmp_path}/first"})
    predictor.save(tmp_path / "saved")
    save_random_bert(tmp_path / "first")
    with pytest.raises(ts.UsageError, match="pretrained model has changed"):
        ts.load_predictor(tmp_path / "saved")
    relocated = ts.load_predictor(tmp_path / "saved", options={"learner.backbone": f"hf:{tmp_path}/second"})
    assert relocated.predict(["w2"])[0].prediction == "b"


@pytest.mark.parametrize(
    ("input_kind", "template", "message"),
    [
        ("images", "hf:{}/bert", "does not take images"),
        ("text", "hf:{}/vit", "does not take text"),
        ("text", "timm:resnet18", "takes images"),
        ("images", "torchvision:resnet19", "Did you mean 'resnet18'"),
        ("images", "timm:no_such_model", "Cannot load timm:no_such_model"),
        ("normalised images", "hf:{}/vit", "from 0 to 1"),
    ],
)
def test_unsuitable_model_is_refused(input_kind, template, message, model_directory, text_family):
    images = torch.linspace(0 if input_kind == "images" else -1, 1, 3072).view(4, 3, 16, 16)
    family = text_family if input_kind == "text" else ts.family(images, label=[0, 0, 1, 1])
    with pytest.raises(ts.UsageError, match=message):
        ts.learner("protonet", family, {"backbone": template.format(model_directory)})


def test_checkpoint_with_missing_weights_is_refused(text_family, tmp_path):
    save_random_bert(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ts.UsageError, match="lacks weights such as"):
        ts.learner("protonet", text_family, {"backbone": f"hf:{tmp_path}"})


def test_finetune_requires_a_pretrained_backbone(text_family):
    with pytest.raises(ts.UsageError, match="is for a pretrained backbone"):
        ts.learner("protonet", text_family, {"finetune": True})


def test_run_refuses_another_backbone(model_directory, text_family):
    run = ts.train(
        text_family, "ridge", steps=1, options=FAST_TRAINING | {"learner.backbone": f"hf:{model_directory}/bert"}
    )
    with pytest.raises(ts.UsageError, match="do not fit"):
        ts.evaluate(run, options={"learner.backbone": "ngrams"})


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr("tasksuite.core.errors.find_spec", lambda name: None)
    with pytest.raises(ts.UsageError, match=r"pip install \"\.\[pretrained\]\""):
        hubs.resolve_source("hf:any", text=True)


@pytest.mark.parametrize("template", ["hf:{}/vit", "timm:{}/timm"])
def test_float_image_features_are_close_to_those_of_8_bit_rounding(template, model_directory, write_classes):
    family = ts.family(write_classes())
    backbone = template.format(model_directory)
    x = torch.linspace(0.2, 0.8, 40).expand(2, 3, 40, 40)
    actual = compute_features(family, backbone, x)
    expected = compute_features(family, backbone, (x * 255).round() / 255)
    assert not torch.equal(actual, expected)
    assert_close(actual, expected, atol=0.05, rtol=0)
