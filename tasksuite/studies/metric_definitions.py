"""The definition and the displayed unit of each metric in a study's report."""

_DEFINITIONS = {
    "accuracy": "The percentage of queries that are classified correctly.",
    "exact_match": "The percentage of queries whose entire output is correct.",
    "auroc": "The area under the ROC curve within a task. Chance is 0.5.",
    "iou": "The intersection over union of the predicted and the true mask.",
    "mse": "The mean squared error of a query.",
    "nll": "The negative log-likelihood of a query, in nats.",
    "nll_pixel": "The negative log-likelihood of a pixel, in nats.",
    "nll_note": "The negative log-likelihood of a note, in nats.",
    "return": "The sum of the rewards.",
    "regret": "The ceiling's return minus the learner's.",
    "calibration": "The mean absolute difference between predicted probability and observed frequency.",
    "order": "The fraction of predictions that change, or their mean squared change, when the support is reversed.",
    "worst_tenth": "The mean of the main metric over the worst 10% of episodes.",
    "score": "The main metric, normalized so that random has 0 and the ceiling has 1.",
    "recognised": "The fraction of samples that a classifier assigns to the correct class.",
    "recognised_real": "The fraction of support images that a classifier assigns to the correct class.",
    "diversity": "The mean distance between samples, divided by that between queries.",
    "novelty": "A sample's distance from the nearest support image, divided by a query's.",
}


def define_metric(metric: str) -> str:
    """Return a sentence that defines `metric`, which may be one that only the user's family knows."""
    return _DEFINITIONS.get(metric, f"The mean over episodes of the family's metric {metric}.")


def is_percent_metric(metric: str) -> bool:
    """Return whether tables display `metric` in percent, as they do every accuracy."""
    return metric.rpartition("_")[2] == "accuracy" or metric == "exact_match"
