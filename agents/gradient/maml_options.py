"""The options of MAML and its variants."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tasksuite.agents.networks.heads import HeadOptions
from tasksuite.core.option_usage import Unused
from tasksuite.options import Count, Fraction, Natural, Positive
from tasksuite.protocol import Spec
from tasksuite.protocol.priors import ArmPrior

_POLICY_GRADIENT_OPTIONS = ("discount", "smoothing", "later", "by_cost")


@dataclass(frozen=True)
class MAMLOptions(HeadOptions):
    """The options of `MAML`, which a variant extends as `MAML.Options`."""

    inner_steps: Natural = 1
    """The number of inner-loop gradient steps on each batch of evidence."""
    test_steps: Natural | None = None
    """The number of inner steps at evaluation, if it differs from `inner_steps`. Far more than in training can
    diverge."""
    inner_lr: Positive = 0.01
    """The inner-loop learning rate. The inner loss is summed over ways and averaged over shots."""
    head_lr: Positive | None = None
    """The inner-loop learning rate of the head, if it differs from `inner_lr`."""
    inner_clip: Positive | None = None
    """The maximum norm of an inner gradient, or none for no clipping. Recipes set it for inputs of unknown scale,
    such as tables."""
    first_order: bool = False
    """Whether the meta-gradient treats the inner gradients as constants, which drops the second derivatives."""
    head: Literal["auto", "zero", "learned"] = "auto"
    """`zero` starts each task's output layer at zero, so any number of ways works; the first step then updates only
    that layer. `learned` is the paper's meta-learned head, for up to `max_ways`. `auto` is `zero` where there are ways,
    and `learned` otherwise."""
    max_ways: Count = 20
    """The number of outputs of a learned classification head."""
    inner_loss: Literal["likelihood", "learned"] = "likelihood"
    """The inner loss: the negative log-likelihood, or a meta-learned loss for image generation."""
    discount: Fraction = 0.95
    """The discount factor (gamma) of the inner policy gradient."""
    smoothing: Fraction = 0.9
    """GAE lambda of the inner policy gradient."""
    later: Positive = 1.0
    """The learning-rate multiplier for each batch of rollouts after the first."""
    by_cost: bool = False
    """Whether the inner learning rates are multiplied by the absolute mean reward of the batch of rollouts. It suits
    rewards that are a negative cost."""


def find_unused_maml_options(options: MAMLOptions, spec: Spec, trains_inner_loop: bool) -> Iterator[Unused]:
    """Yield the options that have no effect, given whether this command meta-trains through the inner loop."""
    if options.head != "learned":
        yield Unused("max_ways", reason="it applies only to learner.head=learned")
    if spec.feedback != "rewards":
        yield Unused(*_POLICY_GRADIENT_OPTIONS, reason="it applies only to rewards")
    if isinstance(spec.prior, ArmPrior):
        yield Unused("discount", "smoothing", reason="a rollout of a bandit has one step")
    if not trains_inner_loop:
        yield Unused("first_order", reason="it applies only to training through the inner steps")
        if options.test_steps is not None:
            yield Unused("inner_steps", reason=f"learner.test_steps={options.test_steps} replaces it")
    test_step_count = options.inner_steps if options.test_steps is None else options.test_steps
    if not test_step_count and not (trains_inner_loop and options.inner_steps):
        names = ("inner_lr", "head_lr", "inner_clip", "inner_loss", *_POLICY_GRADIENT_OPTIONS)
        yield Unused(*names, reason="the learner takes 0 inner steps")
    if not options.inner_steps:
        yield Unused("first_order", reason="learner.inner_steps is 0")
