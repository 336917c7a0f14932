"""The PPO and TRPO updates. Both replay entire trials, so their gradients pass through the learner's adaptation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from tasksuite.core.option_usage import Unused
from tasksuite.core.rng import Stream
from tasksuite.predictions import Categorical, Normal, Prediction, Valued
from tasksuite.protocol import Learner
from tasksuite.training import distributed
from tasksuite.training.objective import compute_flat_gradient
from tasksuite.training.optimizer import Loss, Optimizer, read_loss_and_norm
from tasksuite.training.recipe import Recipe
from tasksuite.training.rollout_buffer import TrialBatch, get_closed_form_policy

# Constants of TRPO.
CONJUGATE_GRADIENT_ITERATIONS = 10
FISHER_DAMPING = 0.01
FISHER_TASK_STRIDE = 4  # The Fisher matrix is estimated from every fourth task.
MAX_LINE_SEARCH_STEPS = 10
BACKTRACK_FACTOR = 0.7
KL_MARGIN = 0.95  # The fraction of `kl` at which the line search aims after a slight excess.
_MAX_CPU_CHUNK_ACTIONS = 2**15


def find_unused_update_options(recipe: Recipe) -> Iterator[Unused]:
    """Yield the `train` options that the update rule of `recipe` does not read."""
    if recipe.update == "trpo":
        yield Unused("epochs", "minibatches", "ratio_clip", reason="it applies only to PPO, and train.update is trpo")
        names = "optimiser", "lr", "schedule", "weight_decay", "clip"
        yield Unused(*names, reason="train.update is trpo, which uses no optimiser; train.kl sets its step size")
        return
    yield Unused("kl", reason="it applies only to TRPO, and train.update is ppo")
    if recipe.epochs == recipe.minibatches == 1:
        yield Unused("ratio_clip", reason="with one epoch of one minibatch, every probability ratio is 1")


def _compute_log_ratios(prediction: Prediction, trials: TrialBatch) -> Tensor:
    """Return the log of each action's probability under `prediction` over that under the behaviour policy."""
    return torch.where(trials.mask, prediction.log_prob(trials.actions) - trials.log_prob, 0)


def _compute_critic_errors(prediction: Prediction, trials: TrialBatch) -> Tensor:
    """Return the critic's squared error at each action, or zeros if there is no critic."""
    errors = (prediction.value - trials.value_targets).square() if isinstance(prediction, Valued) else 0
    return errors * trials.mask


def _sum_over_chunks(function: Callable[[TrialBatch], Tensor], trials: TrialBatch, chunk_size: int) -> Tensor:
    """Sum `function` over chunks of `chunk_size` tasks. The processes of a run divide the tasks among themselves."""
    chunks = trials.select_tasks(distributed.get_local_slice(len(trials.seeds))).split(chunk_size)
    if not chunks:  # This process has no task, but must contribute zeros of the right shape.
        return distributed.sum_over_ranks(0 * function(trials.select_tasks(slice(1))))
    return distributed.sum_over_ranks(torch.stack([function(chunk) for chunk in chunks]).sum(0))


def compute_ppo_loss(learner: Learner[Any], trials: TrialBatch, recipe: Recipe) -> Tensor:
    """Compute PPO's clipped surrogate loss (Schulman et al. 2017) plus the critic's loss, as a mean over actions.

    At the weights that played `trials`, the surrogate's gradient is the plain policy gradient.
    """
    prediction = trials.replay(learner)
    log_ratios = _compute_log_ratios(prediction, trials)
    critic_errors = _compute_critic_errors(prediction, trials)
    ratios = log_ratios.clamp(max=10).exp()
    clipped_ratios = ratios.clamp(1 - recipe.ratio_clip, 1 + recipe.ratio_clip)
    advantages = trials.advantages * trials.mask
    losses = recipe.critic * critic_errors - torch.minimum(ratios * advantages, clipped_ratios * advantages)
    return losses.sum() / trials.mask.sum()


def compute_ppo_gradient(
    learner: Learner[Any], parameters: Sequence[Tensor], trials: TrialBatch, recipe: Recipe
) -> Tensor:
    """Compute the flat gradient of `compute_ppo_loss`, in chunks of `recipe.chunk` tasks."""
    action_count = trials.mask.sum()

    def compute_chunk_gradient(chunk: TrialBatch) -> Tensor:
        chunk_weight = chunk.mask.sum() / action_count
        return compute_flat_gradient(chunk_weight * compute_ppo_loss(learner, chunk, recipe), parameters)

    return _sum_over_chunks(compute_chunk_gradient, trials, recipe.chunk or len(trials.seeds))


def update_with_ppo(
    learner: Learner[Any],
    parameters: Sequence[Tensor],
    trials: TrialBatch,
    recipe: Recipe,
    step: int,
    optimizer: Optimizer,
) -> Loss:
    """Take one optimizer step on each minibatch of tasks, for `recipe.epochs` epochs.

    Args:
        learner: The policy.
        parameters: Its trainable parameters, which are updated in place.
        trials: The trials that it played.
        recipe: The training options.
        step: The index of the training step, which seeds the minibatches and sets the learning rate.
        optimizer: The optimizer of `parameters`.

    Returns:
        The loss of the last minibatch.
    """
    task_count = len(trials.seeds)
    permutations = Stream.of(f"minibatches {recipe.seed}", step).each(recipe.epochs).each(task_count).order()
    permutations = permutations.to(trials.seeds.device, non_blocking=True)
    minibatch_count = min(recipe.minibatches, task_count)
    minibatches = [indices for permutation in permutations for indices in permutation.tensor_split(minibatch_count)]
    for update_index, task_indices in enumerate(minibatches):
        flat_gradient = compute_ppo_gradient(learner, parameters, trials.select_tasks(task_indices), recipe)
        loss = optimizer.clip_and_step(flat_gradient, step, update_index, len(minibatches))
    return loss


def _solve_conjugate_gradient(multiply_by_matrix: Callable[[Tensor], Tensor], right_hand_side: Tensor) -> Tensor:
    """Approximately solve `multiply_by_matrix(x) = right_hand_side`, for a symmetric positive definite matrix."""
    solution = torch.zeros_like(right_hand_side)
    residual = direction = right_hand_side
    tolerance = 1e-10 * (right_hand_side @ right_hand_side)
    for _ in range(CONJUGATE_GRADIENT_ITERATIONS):
        squared_norm = residual @ residual
        if squared_norm <= tolerance:
            break
        product = multiply_by_matrix(direction)
        step_size = squared_norm / (direction @ product)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        direction = residual + (residual @ residual) / squared_norm * direction
    return solution


def create_fisher_product(
    learner: Learner[Any], parameters: Sequence[Tensor], trials: TrialBatch
) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies a vector by the Fisher matrix of the sampled actions.

    That matrix is the mean outer product of the gradients of the actions' log-probabilities.
    """
    log_ratios = _compute_log_ratios(trials.replay(learner), trials)
    action_count = trials.mask.sum()

    def compute_vjp(action_weights: Tensor, create_graph: bool) -> Tensor:
        gradients = torch.autograd.grad(
            log_ratios, parameters, action_weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([gradient.flatten() for gradient in gradients])

    # The vector-Jacobian product is linear in its weights, so its own gradient is the Jacobian-vector product.
    dummy_weights = torch.zeros_like(log_ratios, requires_grad=True)
    dummy_vjp = compute_vjp(dummy_weights, create_graph=True)

    def multiply_by_fisher(vector: Tensor) -> Tensor:
        (jvp,) = torch.autograd.grad(dummy_vjp, dummy_weights, vector, retain_graph=True)
        return compute_vjp(jvp, create_graph=False) / action_count

    return multiply_by_fisher


def _sum_exact_divergence(prediction: Prediction, trials: TrialBatch) -> Tensor:
    """Sum KL(behaviour policy || `prediction`) over the valid actions. It is 0 where there is no closed form."""
    old_policy = trials.policy
    new_policy = get_closed_form_policy(prediction)
    if isinstance(old_policy, Normal) and isinstance(new_policy, Normal):
        divergence = old_policy.compute_kl_divergence(new_policy)
    elif isinstance(old_policy, Categorical) and isinstance(new_policy, Categorical):
        old_log_probs = old_policy.logits.log_softmax(-1)
        terms = old_log_probs.exp() * (old_log_probs - new_policy.logits.log_softmax(-1))
        divergence = torch.where(old_log_probs.isneginf(), 0, terms).sum(-1)  # A logit of -inf would give NaN.
    else:
        divergence = torch.zeros_like(trials.log_prob)
    return torch.where(trials.mask, divergence, 0).sum()


def _assign_parameters(vector: Tensor, parameters: Sequence[Tensor]) -> None:
    """Copy `vector` into `parameters`. Unlike `vector_to_parameters`, this keeps their storages."""
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, values in zip(parameters, vector.split(sizes), strict=True):
        parameter.copy_(values.view_as(parameter))


def update_with_trpo(
    learner: Learner[Any], parameters: Sequence[Tensor], trials: TrialBatch, recipe: Recipe, step: int
) -> None:
    """Take a natural gradient step within the trust region (Schulman et al. 2015).

    The line search accepts a step only if it lowers the surrogate loss, and if the mean KL divergence from the
    behaviour policy is at most `recipe.kl`, both as estimated from the sampled actions and in closed form where there
    is one. If no step qualifies, the parameters are unchanged.

    Args:
        learner: The policy.
        parameters: Its trainable parameters, which are updated in place.
        trials: The trials that it played.
        recipe: The training options.
        step: The index of the training step, for error messages.

    Raises:
        DivergedError: If the loss or its gradient is not finite.
    """
    action_count = trials.mask.sum()
    cpu_chunk_size = max(1, _MAX_CPU_CHUNK_ACTIONS // trials.log_prob.shape[1])
    chunk_size = recipe.chunk or (cpu_chunk_size if trials.seeds.is_cpu else len(trials.seeds))

    def measure_chunk(chunk: TrialBatch) -> Tensor:
        """Return the chunk's contribution to the loss, to the estimated divergence and to the exact divergence."""
        prediction = chunk.replay(learner)
        log_ratios = _compute_log_ratios(prediction, chunk)
        losses = recipe.critic * _compute_critic_errors(prediction, chunk) - log_ratios.expm1() * chunk.advantages
        with torch.no_grad():
            estimated_divergence = (log_ratios.expm1() - log_ratios).sum()
            exact_divergence = _sum_exact_divergence(prediction, chunk)
        return torch.stack([losses.sum(), estimated_divergence, exact_divergence]) / action_count

    def compute_chunk_gradient(chunk: TrialBatch) -> Tensor:
        return compute_flat_gradient(measure_chunk(chunk)[0], parameters)

    flat_gradient = _sum_over_chunks(compute_chunk_gradient, trials, chunk_size)
    initial_loss, gradient_norm = read_loss_and_norm(flat_gradient, step)
    if not gradient_norm:
        return
    gradient = flat_gradient[:-1]
    fisher_trials = trials.select_tasks(slice(None, None, FISHER_TASK_STRIDE))
    multiply_by_fisher = create_fisher_product(learner, parameters, fisher_trials)
    direction = _solve_conjugate_gradient(lambda vector: multiply_by_fisher(vector) + FISHER_DAMPING * vector, gradient)
    update = direction * (2 * recipe.kl / (direction @ gradient)).sqrt()
    # Different machines round differently, and averaging keeps their parameters identical.
    update = distributed.sum_over_ranks(update) / distributed.get_world_size()
    with torch.no_grad():
        initial_parameters = parameters_to_vector(parameters)
        for _ in range(MAX_LINE_SEARCH_STEPS):
            _assign_parameters(initial_parameters - update, parameters)
            measurements = _sum_over_chunks(measure_chunk, trials, chunk_size)
            is_improved = bool(measurements[0] < initial_loss)
            divergence = float(measurements[1:].max())
            if is_improved and divergence <= recipe.kl:
                return
            # The divergence is about quadratic in the step, so a slight excess needs only a slight reduction.
            is_near_limit = is_improved and divergence < 1.5 * recipe.kl
            update *= (KL_MARGIN * recipe.kl / divergence) ** 0.5 if is_near_limit else BACKTRACK_FACTOR
        _assign_parameters(initial_parameters, parameters)
