"""The terms by which papers and other libraries know the options, so that an error can name the real key."""

from collections.abc import Collection

from tasksuite.core.errors import UsageError, create_unknown_name_error

SYNONYMS: dict[str, tuple[str, ...]] = {
    "train.tasks": ("meta_batch_size", "meta_batch", "batch_size", "tasks_per_batch", "num_tasks"),
    "train.steps": ("iterations", "num_iterations", "num_steps", "max_steps", "meta_iterations"),
    "train.lr": ("learning_rate", "meta_lr", "outer_lr", "meta_learning_rate"),
    "train.optimiser": ("optimizer",),
    "train.schedule": ("lr_schedule", "scheduler", "lr_scheduler"),
    "train.clip": ("max_grad_norm", "grad_clip", "gradient_clip", "clip_grad_norm"),
    "train.chunk": ("micro_batch_size", "chunk_size"),
    "train.validate_every": ("eval_every", "eval_interval", "val_interval", "validation_interval"),
    "train.early_stopping": ("early_stopping_rounds", "early_stop", "n_iter_no_change"),
    "train.start": ("init_from", "warm_start"),
    "train.frozen": ("freeze_backbone",),
    "train.update": ("algorithm",),
    "train.epochs": ("ppo_epochs", "update_epochs", "n_epochs"),
    "train.minibatches": ("num_minibatches",),
    "train.ratio_clip": ("clip_range", "clip_ratio", "clip_coef", "clip_epsilon", "clip_eps"),
    "train.kl": ("max_kl", "target_kl", "kl_limit"),
    "train.discount": ("gamma", "discount_factor"),
    "train.smoothing": ("gae_lambda", "lambda", "lam", "gae"),
    "train.entropy": ("ent_coef", "entropy_coef"),
    "train.fade": ("entropy_decay",),
    "train.novelty": ("exploration_bonus",),
    "train.critic": ("vf_coef", "value_coef", "value_loss_coef"),
    "learner.inner_lr": ("fast_lr", "inner_learning_rate", "adaptation_lr", "step_size"),
    "learner.inner_steps": ("adaptation_steps", "adapt_steps", "num_inner_steps"),
    "learner.test_steps": ("eval_steps",),
    "learner.first_order": ("fomaml",),
    "learner.backbone": ("encoder", "model", "network"),
    "learner.width": ("hidden_size", "hidden_dim", "d_model"),
    "family.ways": ("n_way", "n_ways", "num_ways", "num_classes"),
    "family.shots": ("k_shot", "n_shot", "num_shots", "n_support", "support_size"),
    "family.queries": ("n_query", "num_queries", "query_size"),
    "family.unlabelled": ("unlabeled",),
    "family.labelled": ("labeled",),
}


def create_unknown_option_error(prefix: str, name: str, known_names: Collection[str]) -> UsageError:
    """Create the error for an option that does not exist.

    Args:
        prefix: What precedes the name in the user's key, such as `train.` or `sweep.train.`.
        name: The unknown name.
        known_names: The options that exist under `prefix`.

    Returns:
        An error that names the real key if `name` is a synonym or belongs to another group, or else the nearest key.
    """
    group = prefix.removesuffix(".").rpartition(".")[2]
    keys = [key for key, synonyms in SYNONYMS.items() if name.lower() in (key.partition(".")[2], *synonyms)]
    for key in keys:
        real_group, _, real_name = key.partition(".")
        if real_name in known_names:
            return UsageError(f"Unknown option {prefix + name!r}. Did you mean {prefix + real_name!r}?")
        if real_group != group and group in ("family", "learner", "train"):
            return UsageError(f"Unknown option {prefix + name!r}. Did you mean {key!r}?")
    return create_unknown_name_error("option", prefix + name, (prefix + known_name for known_name in known_names))
