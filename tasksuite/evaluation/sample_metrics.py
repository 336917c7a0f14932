"""Metrics of generated images: class recognition, diversity, and novelty relative to the support."""

import logging
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from tasksuite import data
from tasksuite.core.rng import Stream
from tasksuite.protocol import Family, Round, get_capability
from tasksuite.protocol.runner import play
from tasksuite.runs import factory
from tasksuite.runs.cache_keys import hash_family, hash_values
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.judges import AUTO_JUDGE, build_judge_family, load_named_judge
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.wrappers.generation import GenerationWrapper

logger = logging.getLogger(__name__)

JUDGE_WAYS = 20  # The judge chooses among at most this many classes.
JUDGE_TRAINING_STEPS = 300  # of the automatic judge


def _blur_images(images: Tensor) -> Tensor:
    """Average-pool images of shape `task item channel height width`, and flatten them to `task item feature`."""
    pooled = functional.avg_pool2d(images.flatten(1, 2), kernel_size=4, stride=2, padding=2)
    return pooled.unflatten(1, (images.shape[1], -1)).flatten(2)


def _compute_distances(images: Tensor, other_images: Tensor) -> Tensor:
    """Return the L1 distances between blurred images, of shape `task item other_item`.

    Blurring keeps an image close to a copy of it that is shifted by a pixel.
    """
    return torch.cdist(_blur_images(images), _blur_images(other_images), p=1)


def _compute_diversity(images: Tensor) -> Tensor:
    """Return each task's mean distance between two of its images."""
    return _compute_distances(images, images).mean((1, 2))


def _compute_novelty(images: Tensor, support_images: Tensor) -> Tensor:
    """Return each task's mean distance from an image to its nearest support image."""
    return _compute_distances(images, support_images).amin(2).mean(1)


def _normalize_score(sample_score: Tensor, query_score: Tensor) -> Tensor:
    return (sample_score / query_score.clamp(min=1e-3)).double()


def _compute_pixel_scores(samples: Tensor, support_images: Tensor, query_images: Tensor) -> dict[str, Tensor]:
    """Return the diversity and novelty of generated `samples`, divided by those of the real `query_images`.

    A score of 1 matches the real images. 0 means identical samples, or copies of the support.
    """
    scores = {}
    if samples.shape[1] > 1:
        scores["diversity"] = _normalize_score(_compute_diversity(samples), _compute_diversity(query_images))
    if support_images.shape[1]:
        query_novelty = _compute_novelty(query_images, support_images)
        scores["novelty"] = _normalize_score(_compute_novelty(samples, support_images), query_novelty)
    return scores


@lru_cache(maxsize=4)
def _load_auto_judge(judge_family: Family) -> AnyLearner:
    """Return a ProtoNet that is trained on the training classes only. Its weights are cached on disk."""
    image_shape = judge_family.spec.inputs.shape
    assert image_shape is not None
    backbone = "conv4-thin" if min(image_shape[1:]) >= 16 else "mlp"
    options = {"learner.backbone": backbone, "train.val_episodes": 20}

    def train_judge() -> tuple[dict[str, Tensor], str]:
        from tasksuite.training.loop import train  # Most evaluations never need it, and it is slow to import.

        logger.info("Training the classifier that judges samples, once.")
        with torch.enable_grad():  # The judge is first needed during an evaluation, which disables gradients.
            run = train(judge_family, "protonet", steps=JUDGE_TRAINING_STEPS, options=options, progress=False)
        return dict(run.learner.cpu().state_dict()), ""

    judge = factory.learner("protonet", judge_family, {"backbone": backbone})
    cache_key = hash_values(hash_family(judge_family, "train"), options, JUDGE_TRAINING_STEPS)
    weights, _ = data.load_cached_tensors(f"judge-{cache_key}", train_judge)
    judge.load_state_dict(weights)
    return judge.eval()


def get_judge(generation: GenerationWrapper) -> AnyLearner | None:
    """Return the few-shot classifier that scores generated images, as `family.judge` selects it.

    The result is `None` if that option disables it, or there are too few classes.
    """
    judge_family = build_judge_family(generation)
    if judge_family is None:
        return None
    judge_name = str(generation.options.judge)
    return _load_auto_judge(judge_family) if judge_name == AUTO_JUDGE else load_named_judge(judge_name, judge_family)


def _judge_images(
    generation: GenerationWrapper, split: str, indices: Tensor, images: Tensor, query_images: Tensor
) -> Tensor | None:
    """Return whether the judge, a few-shot classifier, assigns each of `images` to its task's class.

    The result has the shape `task item`, or is `None` without a judge.

    The judge's support for that class is `query_images`, which the learner has not seen. Each other class has as many.
    """
    judge = get_judge(generation)
    plan = get_sampling_plan(generation.one_way_family, split)
    if judge is None or plan is None or len(plan.pool.names) < 2:
        return None
    pool = plan.pool
    class_count = len(pool.names)
    ways = min(JUDGE_WAYS, class_count, judge.max_ways or JUDGE_WAYS)
    shots = query_images.shape[1]
    indexed_episode = plan.sample_episodes(pool, *generation.streams(split, indices))
    true_classes = pool.get_class_indices(indexed_episode.query.x[:, :1])

    stream = Stream.of(f"judge {split}", indices)
    other_classes = stream.distinct(ways - 1, class_count - 1)
    other_classes += other_classes >= true_classes  # This skips the true class.
    item_offsets = stream.fork("items").each(ways - 1).each(shots).below(pool.sizes[other_classes, None])
    other_images = pool.take(pool.starts[other_classes, None] + item_offsets).flatten(1, 2)

    # The true class is the last way, so a tie counts as a miss.
    support_x = torch.cat([other_images, query_images], 1)
    support_y = torch.arange(ways).repeat_interleave(shots).expand(len(support_x), -1)
    placeholder_targets = support_y[:, :1].expand(images.shape[:2])
    transcript = play(judge, Round.labelled(support_x, support_y, images, placeholder_targets, ways))
    return transcript.predictions[0].point() == ways - 1


def compute_sample_scores(
    family: Family, split: str, indices: Tensor, episode: Round, samples: Tensor
) -> dict[str, Tensor]:
    """Score the images that a learner generated.

    Args:
        family: A family with `generate=true`.
        split: The split of the episodes.
        indices: The episodes' indices, of shape `task`.
        episode: The episodes. Their targets are the real images.
        samples: The generated images, of shape `task item channel height width`, quantized as the targets are.

    Returns:
        One value per episode for those of these metrics that apply: `diversity`, `novelty`, `recognised` (the
        fraction of samples that the judge assigns to the right class) and `recognised_real` (that of the support).
    """
    generation = get_capability(family, GenerationWrapper)
    assert generation is not None
    sample_images = generation.pixels.dequantize(samples.cpu())
    support_images = generation.pixels.dequantize(episode.support.y.cpu())
    query_images = generation.pixels.dequantize(episode.key.y.cpu())
    scores = _compute_pixel_scores(sample_images, support_images, query_images)
    judged_images = torch.cat([sample_images, support_images], 1)
    is_recognised = _judge_images(generation, split, indices, judged_images, query_images)
    if is_recognised is None:
        return scores
    sample_hits, support_hits = is_recognised.double().tensor_split([sample_images.shape[1]], 1)
    for name, hits in (("recognised", sample_hits), ("recognised_real", support_hits)):
        if hits.shape[1]:
            scores[name] = hits.mean(1)
    return scores
