"""Upgrades the state-dict keys of stored weights after attributes of built-in modules were renamed."""

from collections.abc import Mapping

from torch import Tensor, nn

from tasksuite.core.inheritance import is_built_in

# For each built-in class, by name: the current name of each attribute that format 1 stored under another.
RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    # agents/memory
    "SequenceLearner": {"project": "input_projection", "labels": "label_codec", "actor": "reward_codec"},
    "PairedTokenLearner": {"unanswered": "missing_label_embedding"},
    "LabelCodec": {"code": "label_embedding"},
    "RewardCodec": {"rows": "row_memory", "mix": "step_projection", "code": "row_encoder", "ask": "row_query"},
    "Recurrent": {"read": "readout"},
    "SGDStore": {
        "ask": "read_head",
        "write": "write_head",
        "rate": "learning_rate_head",
        "first": "initial_hidden_weight",
        "second": "initial_output_weight",
    },
    "DenseBlock": {"own": "current_projection", "remember": "cache_projection", "blank": "initial_cache"},
    "AttentionBlock": {"ask": "query_projection", "remember": "cache_projection", "blank": "initial_cache"},
    "TransformerLayer": {
        "first_norm": "attention_norm",
        "second_norm": "feedforward_norm",
        "feed": "feedforward",
        "blank": "null_key_value",
    },
    # agents/metric
    "SelectionPolicy": {"own": "item_encoder"},
    "GraphLayer": {
        "edge": "edge_network",
        "update": "node_network",
        "direct": "distance_weight",
        "agreement": "label_agreement_weight",
        "keeps": "label_retention_logit",
    },
    "GNN": {"last": "output_layer"},
    "Hallucinator": {"seen": "feature_projection", "noise": "noise_projection", "middle": "hidden_layers"},
    "MatchingNetwork": {"passes": "support_lstms", "reader": "query_lstm"},
    "RelationNetwork": {
        "query": "query_projection",
        "way": "prototype_projection",
        "gap": "difference_projection",
        "rest": "relation_module",
        "direct": "distance_weight",
    },
    "MaskedSoftKMeans": {"masking": "mask_network"},
    # agents/pooling
    "ANP": {
        "project": "input_projection",
        "code": "label_embedding",
        "value": "deterministic_encoder",
        "summand": "latent_encoder",
        "match": "key_projection",
        "infer": "latent_head",
        "read": "decoder",
    },
    "CNP": {
        "project": "input_projection",
        "code": "label_embedding",
        "write": "pair_encoder",
        "read": "decoder",
        "usual": "shared_weights",
    },
    "CueRegression": {"cues": "cue_projection", "liking": "cue_prior"},
    "AttentionPixelCNN": {"look": "patch_encoder", "blank": "null_patch"},
    "NeuralStatistician": {
        "statistic": "statistic_network",
        "unpack": "context_projection",
        "expected": "latent_decoder",
        "inferred": "inference_network",
        "own": "latent_projection",
        "shortcut": "statistic_skip",
    },
    # agents/programs
    "ProgramSynthesis": {
        "coder": "target_head",
        "pair": "pair_encoder",
        "whole": "specification_encoder",
        "written": "token_embedding",
    },
    # agents/reference
    "KDE": {
        "broad_share": "background_logit_coefficients",
        "blur": "log_blur_std",
        "slip": "pixel_noise_logit",
        "broad": "background",
        "width": "bandwidth_coefficients",
    },
}


def _get_renamed_attributes(module: nn.Module) -> dict[str, str]:
    """Return the renames of the built-in classes of `module`, except old names that a user's subclass defines."""
    return {
        old_name: new_name
        for cls in filter(is_built_in, type(module).__mro__)
        for old_name, new_name in RENAMED_ATTRIBUTES.get(cls.__name__, {}).items()
        if not hasattr(module, old_name)
    }


def migrate_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` under the keys that `model` uses. Keys that are current or unknown are left unchanged.

    Args:
        model: The module into which the weights will be loaded.
        weights: A state dict of any supported format.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    renames_by_path = {path: _get_renamed_attributes(module) for path, module in modules.items()}

    def migrate_key(key: str) -> str:
        names: list[str] = []
        for name in key.split("."):
            renames = renames_by_path.get(".".join(names), {})
            names.append(renames.get(name, name))
        return ".".join(names)

    return {migrate_key(key): tensor for key, tensor in weights.items()}
