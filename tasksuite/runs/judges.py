"""Loading of the classifier that `family.judge` names, which scores the images that a learner generates."""

from functools import lru_cache

from tasksuite.core.errors import UsageError
from tasksuite.options import group_options
from tasksuite.protocol import Family, get_capability
from tasksuite.runs import factory
from tasksuite.runs.cache_keys import hash_options
from tasksuite.runs.candidates import resolve_candidates
from tasksuite.runs.factory import AnyLearner
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.wrappers.generation import GenerationWrapper

AUTO_JUDGE = "auto"  # Evaluation trains this judge itself.


def build_judge_family(generation: GenerationWrapper) -> Family | None:
    """Return the 2-way 1-shot family of the judge, which is the classifier that scores generated images.

    Returns:
        `None` if `family.judge` is disabled, or there are fewer than two classes to train on or to choose among.
    """
    judge_name = generation.options.judge
    if judge_name is None:
        return None
    family = generation.classification_family
    required_splits = ("train", "val") if judge_name == AUTO_JUDGE else family.splits[-1:]
    for split in required_splits:
        plan = get_sampling_plan(family, split) if split in family.splits else None
        if plan is None or len(plan.pool.names) < 2:
            return None
    return factory.family(family, ways=2, shots=1, queries=1)


def load_named_judge(name: str, judge_family: Family) -> AnyLearner:
    """Return the judge `name`, a run or a learner that needs no training, in evaluation mode.

    Raises:
        UsageError: If it cannot classify the images of `judge_family`.
    """
    return _load_cached_judge(name, judge_family, hash_options("family", {"judge": name}))


@lru_cache(maxsize=4)
def _load_cached_judge(name: str, judge_family: Family, content_hash: str) -> AnyLearner:
    """Load the classifier `name` that scores generated images (the judge), in evaluation mode.

    `content_hash` is in the cache key, so that a retrained run or an edited file is loaded again.
    """
    try:
        candidates = resolve_candidates(name, judge_family, "test", group_options(None), ())
    except UsageError as error:
        raise UsageError(f"family.judge must classify these images, and {name} cannot. {error}") from None
    return candidates[0].learner.eval()


def validate_judge(family: Family) -> None:
    """Load any classifier that `family.judge` names, so that an invalid one is reported before training starts.

    Raises:
        UsageError: If it cannot classify the family's images.
    """
    generation = get_capability(family, GenerationWrapper)
    if generation is None or generation.options.judge == AUTO_JUDGE:
        return
    judge_family = build_judge_family(generation)
    if judge_family is not None:
        load_named_judge(str(generation.options.judge), judge_family)
