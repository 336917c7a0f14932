"""Pretrained features equal each model's reference usage. The models are tiny, local and randomly initialised."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.testing import assert_close

import tasksuite as ts
from tasksuite import spaces
from tasksuite.agents.networks import hubs, pretrained
from tasksuite.agents.networks.encoders import create_encoder
from tasksuite.agents.networks.image_transforms import wrap_image_processor
from tasksuite.nn.feature_versions import use_stored_version

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT_SIZES = SIZES | {"vocab_size": 24, "max_position_embeddings": 12, "pad_token_id": 0, "initializer_range": 0.3}
TOWER_SIZES = TEXT_SIZES | {"bos_token_id": 2, "eos_token_id": 3}
IMAGE_SIZES = SIZES | {"image_size": 16, "patch_size": 8, "initializer_range": 0.3}
TEXTS = ["w1", "w2 w3 w4", "w5 w6 " * 20, "w7 w8 w9"]
PIXELS = np.random.default_rng(0).integers(256, size=(3, 20, 20, 3), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS).movedim(-1, 1) / 255
CROP = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def save_text_model(model, directory, **tokenizer_options):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(19))]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, **tokenizer_options)
    tokenizer.save_pretrained(directory)
    model.eval().save_pretrained(directory)
    return tokenizer


def save_sentence_model(directory, pooling, layers=(), padding_side="right", **options):
    save_text_model(hf.BertModel(hf.BertConfig(**TEXT_SIZES)), directory / "base", padding_side=padding_side)
    transformer = modules.Transformer(str(directory / "base"), max_seq_length=9)
    SentenceTransformer(modules=[transformer, pooling, *layers], device="cpu", **options).save(str(directory / "model"))
    return directory / "model"


def compute_features(network, x):
    preprocessor = next(layer for layer in network.modules() if isinstance(layer, ts.protocol.Preprocessor))
    with torch.no_grad():
        return network.eval()(preprocessor.preprocess(x))


def assert_features(directory, x, expected):
    space = spaces.images(3, x.shape[-1]) if x.is_floating_point() else spaces.Text()
    expected = pretrained.FEATURE_NORM * torch.nn.functional.normalize(expected.detach(), dim=-1)
    for finetune in (False, True):
        network, _ = create_encoder(space, f"hf:{directory}", finetune)
        assert_close(compute_features(network, x), expected, atol=1e-4, rtol=1e-4)


def assert_text_features(directory, embed_text):
    """`embed_text` is the reference usage for one text by itself."""
    assert_features(directory, spaces.encode_texts(TEXTS, 200), torch.cat([embed_text(text) for text in TEXTS]))


SENTENCE_MODELS = {
    "max": lambda: {"pooling": modules.Pooling(16, "max")},
    "weighted mean": lambda: {"pooling": modules.Pooling(16, "weightedmean")},
    "several poolings": lambda: {"pooling": modules.Pooling(16, ("cls", "mean_sqrt_len_tokens"))},
    "left padding": lambda: {"pooling": modules.Pooling(16, "lasttoken"), "padding_side": "left"},
    "dense": lambda: {"pooling": modules.Pooling(16), "layers": [modules.Normalize(), modules.Dense(16, 5)]},
    "truncated": lambda: {"pooling": modules.Pooling(16), "truncate_dim": 6},
    "prompt": lambda: {
        "pooling": modules.Pooling(16, include_prompt=False),
        "prompts": {"query": "w17 w18 "},
        "default_prompt_name": "query",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_sentence_model_features_equal_encode(name, tmp_path):
    directory = save_sentence_model(tmp_path, **SENTENCE_MODELS[name]())
    reference = SentenceTransformer(str(directory), device="cpu")
    assert_text_features(directory, lambda text: reference.encode([text], convert_to_tensor=True).clone())


@pytest.mark.slow
def test_changed_dense_layer_invalidates_cache_and_predictor(tmp_path):
    directory = save_sentence_model(tmp_path, modules.Pooling(16), [modules.Dense(16, 5)])
    options = {"learner.backbone": f"hf:{directory}"}
    ts.adapt("protonet", {"a": TEXTS[:2], "b": TEXTS[2:]}, options=options).save(tmp_path / "predictor")
    modules.Dense(16, 5).save(str(directory / "2_Dense"))
    reference = SentenceTransformer(str(directory), device="cpu")
    assert_text_features(directory, lambda text: reference.encode([text], convert_to_tensor=True).clone())
    with pytest.raises(ts.UsageError, match="pretrained model has changed"):
        ts.load_predictor(tmp_path / "predictor")


@pytest.mark.slow
@pytest.mark.parametrize("finetune", [False, True])
def test_weights_without_feature_version_keep_mean_pooling(finetune, tmp_path):
    directory = save_sentence_model(tmp_path, modules.Pooling(16, "max"), [modules.Dense(16, 5)])
    x = spaces.encode_texts(TEXTS[:2], 20)
    network, _ = create_encoder(spaces.Text(), f"hf:{directory}", finetune)
    compute_features(network, x)  # The cache now holds the features of the current version.
    state = {key: value for key, value in network.state_dict().items() if not ("version" in key or "layers" in key)}
    network.load_state_dict(state)
    expected = compute_features(create_encoder(spaces.Text(), f"hf:{tmp_path / 'base'}")[0], x)
    assert_close(compute_features(network, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("input_names", [["input_ids"], ["input_ids", "attention_mask"]])
def test_siglip_text_is_padded_to_maximum_length(input_names, tmp_path):
    model = hf.SiglipModel(hf.SiglipConfig(text_config=TOWER_SIZES, vision_config=IMAGE_SIZES))
    tokenizer = save_text_model(model, tmp_path, model_max_length=12, model_input_names=input_names)

    def embed_text(text):
        inputs = tokenizer([text], padding="max_length", truncation=True, return_tensors="pt")
        return model.get_text_features(**inputs).pooler_output

    assert_text_features(tmp_path, embed_text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_model", "embed"),
    [
        (
            lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TOWER_SIZES, vision_config=IMAGE_SIZES, projection_dim=7)),
            lambda model, ids: model.get_text_features(ids).pooler_output,
        ),
        (
            lambda: hf.CLIPTextModelWithProjection(hf.CLIPTextConfig(**TOWER_SIZES, projection_dim=7)),
            lambda model, ids: model(ids).text_embeds,
        ),
        (lambda: hf.CLIPTextModel(hf.CLIPTextConfig(**TOWER_SIZES)), lambda model, ids: model(ids).pooler_output),
        (lambda: hf.DPRContextEncoder(hf.DPRConfig(**TEXT_SIZES)), lambda model, ids: model(ids).pooler_output),
    ],
    ids=["clip", "clip projection", "clip tower", "dpr"],
)
def test_text_embedding_model_uses_its_own_pooling(create_model, embed, tmp_path):
    model = create_model()
    tokenizer = save_text_model(model, tmp_path)  # It states no maximum length.
    options = {"truncation": True, "max_length": 12, "return_tensors": "pt"}
    assert_text_features(tmp_path, lambda text: embed(model, tokenizer([text], **options).input_ids))


def test_encoder_only_t5_checkpoint_is_accepted(tmp_path):
    model = hf.T5EncoderModel(hf.T5Config(vocab_size=24, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2))
    tokenizer = save_text_model(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"is_encoder_decoder": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_text_features(tmp_path, lambda text: model(torch.tensor([tokenizer.encode(text)]))[0].mean(1))


@pytest.mark.parametrize("finetune", [False, True])
def test_model_without_attention_mask_ignores_other_texts(finetune, tmp_path):
    model = hf.FNetModel(hf.FNetConfig(vocab_size=24, hidden_size=16, num_hidden_layers=1, intermediate_size=16))
    tokenizer = save_text_model(model, tmp_path)
    expected = model(torch.tensor([tokenizer.encode(TEXTS[0])])).last_hidden_state.mean(1)
    network, _ = create_encoder(spaces.Text(), f"hf:{tmp_path}", finetune)
    actual = compute_features(network, spaces.encode_texts(TEXTS, 200))
    assert torch.cosine_similarity(actual[:1], expected).item() == pytest.approx(1, abs=1e-5)


def embed_without_masking(model, pixels):
    model.config.mask_ratio = 0.0
    return model(pixels).last_hidden_state[:, 0]


IMAGE_MODELS = {
    "vit-mae": (lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**IMAGE_SIZES)), embed_without_masking),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TOWER_SIZES, vision_config=IMAGE_SIZES, projection_dim=7)),
        lambda model, pixels: model.get_image_features(pixels).pooler_output,
    ),
    "clip projection": (
        lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**IMAGE_SIZES, projection_dim=7)),
        lambda model, pixels: model(pixels).image_embeds,
    ),
    "data2vec classifier": (
        lambda: hf.Data2VecVisionForImageClassification(hf.Data2VecVisionConfig(**IMAGE_SIZES)),
        lambda model, pixels: model.data2vec_vision(pixels).pooler_output,
    ),
    "no class token": (
        lambda: hf.IJepaModel(hf.IJepaConfig(**IMAGE_SIZES)),
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_features_equal_reference_usage(name, tmp_path):
    create_model, embed = IMAGE_MODELS[name]
    model = create_model().eval()
    model.save_pretrained(tmp_path)
    processor = hf.CLIPImageProcessor(**CROP)
    processor.save_pretrained(tmp_path)
    pixels = processor(list(map(Image.fromarray, PIXELS)), return_tensors="pt").pixel_values
    assert_features(tmp_path, IMAGES, embed(model, pixels))


def test_vit_mae_patches_keep_their_order():
    network = hubs.ImageModel(hf.ViTMAEModel(hf.ViTMAEConfig(**IMAGE_SIZES)).eval(), paired=False, pooled=True)
    first, second = (
        hubs.compute_feature_maps(lambda x, uncropped: x, network, IMAGES[..., :16, :16]) for _ in range(2)
    )
    assert first.shape == (3, 16, 2, 2)
    assert_close(first, second)


def test_model_that_is_random_in_evaluation_is_refused(monkeypatch):
    noisy = torch.nn.Flatten()
    noisy.register_forward_hook(lambda layer, inputs, output: output + torch.randn_like(output))
    monkeypatch.setattr(pretrained, "_load_cached_model", lambda source: (lambda x: x, noisy))
    with pytest.raises(ts.UsageError, match="random in evaluation mode"):
        pretrained._compute_feature_bytes(hubs.ModelSource("hf", "noisy", "", text=False), IMAGES)


def test_elongated_image_is_not_cropped():
    x = torch.ones(1, 3, 20, 100)
    x[..., :10] = 0
    assert wrap_image_processor(hf.BitImageProcessor(**CROP))(x).min() < -1


def test_float_image_keeps_levels_finer_than_8_bits():
    transform = wrap_image_processor(hf.ViTImageProcessor(size={"height": 16, "width": 16}))
    levels = torch.tensor([0.0005, 0.001, 1.2])
    assert_close(transform(levels.view(3, 1, 1, 1).expand(3, 1, 20, 20)).mean((1, 2, 3)), 2 * levels - 1)


def test_strokes_features_ignore_ink_polarity_unless_weights_are_version_1():
    x = ts.family("glyphs").episodes("test", [0]).support.x[0]
    network, _ = create_encoder(spaces.images(1, 28), "strokes")
    assert_close(compute_features(network, 1 - x), compute_features(network, x))
    network.load_state_dict({key: value for key, value in network.state_dict().items() if "version" not in key})
    assert not torch.allclose(compute_features(network, 1 - x), compute_features(network, x), atol=1e-3)


@pytest.mark.slow
def test_format_1_run_with_dense_layer_is_resumed_and_started_from(tmp_path):
    backbone = f"hf:{save_sentence_model(tmp_path, modules.Pooling(16), [modules.Dense(16, 5)])}"
    texts = [f"{TEXTS[index % len(TEXTS)]} {index}" for index in range(600)]
    family = ts.family((texts, [index % 30 for index in range(600)]))
    options = {"learner.backbone": backbone, "train.tasks": 2, "train.val_episodes": 2}
    with use_stored_version({}):
        run = ts.train(family, "maml", tmp_path / "run", steps=1, options=options)
    run.record.model_copy(update={"versions": {"tasksuite": "0.1.0"}}).save(run.path)
    assert ts.train(family, "maml", run.path, steps=1, options=options).log == run.log
    assert ts.Trainer(family, "ridge", {"train.start": run.path}).learner.feature_count == 16


def test_backbone_built_for_unversioned_weights_has_their_width(tmp_path):
    backbone = f"hf:{save_sentence_model(tmp_path, modules.Pooling(16), [modules.Dense(16, 5)])}"
    with use_stored_version({}):
        assert create_encoder(spaces.Text(), backbone)[1] == 16
    assert create_encoder(spaces.Text(), backbone)[1] == 5
