"""Every check rejects a defective example."""

from dataclasses import dataclass
from functools import cache

import pytest
import torch
from torch import nn

import tasksuite as ts
from tasksuite import spaces
from tasksuite.agents.reference.random import Random
from tasksuite.checks import families, learners
from tasksuite.predictions import Categorical, Normal


@dataclass(frozen=True)
class Blobs(ts.Family):
    """It passes every check unless `defect` is set."""

    ways: int = 3
    defect: str = ""

    @property
    def spec(self):
        return ts.Spec(spaces.values(3 if self.defect == "shape" else 2), spaces.Choice())

    def ceiling(self, split, indices):
        if self.defect == "ceiling error":
            raise KeyError("noise")
        if self.defect == "ceiling type":
            return "high"
        return torch.full((len(indices),), 1.5 if self.defect == "ceiling range" else 0.9)

    def strata(self, split, indices):
        if self.defect == "strata type":
            return indices % 2
        if self.defect == "strata keys":
            return {str(parity): indices % 2 == parity for parity in (indices % 2).tolist()}
        return {"even": indices % 2 == 0}

    def episodes(self, split, indices):
        task, data = self.streams("test" if self.defect == "one split" else split, indices)
        if self.defect == "batch":
            task, data = self.streams(split, range(indices[0], indices[0] + len(indices)))
        if self.defect == "custom stream":
            task = data = ts.Stream.of("custom", torch.as_tensor(indices) + len(split))
        if self.defect == "global":
            torch.rand(1)
        if self.defect == "resized":
            data = data.fork(str(self.shots))
        centres = 5 * task.each(self.ways).each(2).normal()
        if self.defect == "fixed labels":
            centres = 5 * torch.arange(self.ways)[:, None].expand_as(centres)
        items = data.each(self.ways).each(4 + self.shots)
        x = (centres[:, :, None] + items.each(2).normal()).float()
        y = torch.arange(self.ways)[:, None].expand(x.shape[:3])
        order = ts.Stream(items.keys[:, :, :4].flatten(1)).order()
        if self.defect == "ordered":
            order = order.sort().values
        query_x = x[:, :, :4].flatten(1, 2).take_along_dim(order[..., None], 1)
        query_y = y[:, :, :4].flatten(1).gather(1, order)
        if self.defect == "copied target":
            query_x[..., 0] = query_y
        start = 3 if self.defect == "overlap" else 4
        return ts.Round.labelled(x[:, :, start:].flatten(1, 2), y[:, :, start:].flatten(1), query_x, query_y, self.ways)


@dataclass(frozen=True)
class RandomPool(ts.PoolFamily):
    defect: str = ""

    @property
    def spec(self):
        return ts.Spec(spaces.values(2), spaces.Choice())

    @cache  # noqa: B019
    def pool(self, split):
        items = ts.Stream.of("" if self.defect == "copies" else split, torch.arange(200)).each(2).normal().float()
        prefix = "" if self.defect == "shared classes" else split
        return ts.Pool(items, torch.full((20,), 10), [f"{prefix}{number}" for number in range(20)])

    def sample_indexed_episodes(self, split, indices):
        support, query, key = super().sample_indexed_episodes(split, indices)
        if self.defect == "sorted labels":
            rank = torch.empty_like(support.y).scatter(1, support.y, support.x.argsort(1).argsort(1))
            support = support._replace(y=rank.gather(1, support.y))
            key = key._replace(y=rank.gather(1, key.y))
        return ts.Round(support, query, key)


@dataclass(frozen=True)
class RandomWalk(ts.Family):
    """Its support follows its queries in time."""

    shots: int = 5
    defect: str = "future support"

    @property
    def spec(self):
        return ts.Spec(spaces.values(4), spaces.values(1))

    def episodes(self, split, indices):
        windows = self.streams(split, indices)[0].each(8 + self.shots).normal().cumsum(1).float().unfold(1, 5, 1)
        return ts.Round.labelled(windows[:, 4:, :4], windows[:, 4:, 4:], windows[:, :4, :4], windows[:, :4, 4:])


class QueryDependentCategorical(Categorical):
    def point(self):
        return self.logits.softmax(-1).cumsum(1).argmin(-1)


class InflatedNormal(Normal):
    def log_prob(self, y):
        return super().log_prob(y) + 1


class InflatedDensity(Random):
    def predict(self, state, query):
        return InflatedNormal(*super().predict(state, query))


class Kernel(ts.Learner):
    """It passes every check unless `defect` is set."""

    @dataclass(frozen=True)
    class Options:
        defect: str = ""

    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.width = nn.Parameter(torch.tensor(0.05))
        self.defect = options.defect
        self.call_count = 0
        self.register_buffer("observation_count", torch.zeros(()))

    def init(self, seeds):
        return ()

    def observe(self, state, evidence):
        self.observation_count += self.defect == "buffer"
        self.call_count += self.defect == "attribute"
        self.last_state = (*state, evidence)
        return self.last_state

    def predict(self, state, query):
        state = self.last_state if self.defect == "stored" else state
        x, y, mask = (torch.cat([getattr(evidence, name) for evidence in state], 1) for name in ("x", "y", "mask"))
        query_x = query.x - (query.x.mean(1, keepdim=True) if self.defect == "queries" else 0)
        query_x = query_x - (x[:, :1].mean(0) if self.defect == "tasks" else 0)
        similarities = (-self.width * torch.cdist(query_x, x)).exp() * (mask | (self.defect == "padding"))[:, None]
        ways = 4 if self.defect == "fixed head" else query.ways.shape[1]
        logits = similarities @ nn.functional.one_hot(y, ways).float() * (1 + self.call_count)
        if self.defect == "point":
            return QueryDependentCategorical(*Categorical.among(logits, query.ways))
        return Categorical(logits) if self.defect == "fixed head" else Categorical.among(logits, query.ways)

    def unroll(self, seeds, packed_rounds):
        if self.defect == "future evidence":
            return self.predict((packed_rounds.evidence,), packed_rounds.query)
        return super().unroll(seeds, packed_rounds)


DEFECTIVE_FAMILIES = [
    (Blobs(defect="ceiling error"), families.check_ceiling_and_strata, "raised KeyError"),
    (Blobs(defect="ceiling type"), families.check_ceiling_and_strata, "one number per task"),
    (Blobs(defect="ceiling range"), families.check_ceiling_and_strata, "better than the accuracy"),
    (Blobs(defect="strata type"), families.check_ceiling_and_strata, "dict of boolean masks"),
    (Blobs(defect="strata keys"), families.check_ceiling_and_strata, "same keys"),
    (Blobs(defect="shape"), families.check_spec_conformance, "is not in"),
    (Blobs(defect="batch"), families.check_reproducibility, "alone and in a batch"),
    (Blobs(defect="global"), families.check_reproducibility, "global random"),
    (Blobs(defect="resized"), families.check_nested_sizes, "loses examples"),
    (Blobs(defect="one split"), families.check_disjoint_splits, "same stream"),
    (Blobs(defect="custom stream"), families.check_disjoint_splits, "same episodes"),
    (RandomPool(defect="shared classes"), families.check_disjoint_splits, "share 20 classes"),
    (RandomPool(defect="copies"), families.check_disjoint_splits, "identical items"),
    (Blobs(defect="overlap"), families.check_disjoint_items, "also in its support"),
    (Blobs(defect="fixed labels"), families.check_label_permutation, "Permute the labels"),
    (RandomPool(defect="sorted labels"), families.check_label_permutation, "Permute the labels"),
    (Blobs(defect="ordered"), families.check_query_shuffling, "its position"),
    (Blobs(defect="copied target"), families.check_hidden_targets, "gives its target"),
    (RandomWalk(), families.check_time_order, "query targets appear in the support inputs"),
]
DEFECTIVE_LEARNERS = [
    ("future evidence", learners.check_causality, "disclosed only later"),
    ("queries", learners.check_query_independence, "other queries"),
    ("padding", learners.check_padding_invariance, "with padding"),
    ("tasks", learners.check_task_independence, "other tasks"),
    ("buffer", learners.check_stateless_evaluation, "changed observation_count"),
    ("attribute", learners.check_stateless_evaluation, "differently after another"),
    ("stored", learners.check_immutable_state, "earlier state"),
    ("point", learners.check_query_independence, "other queries"),
    ("fixed head", learners.check_other_sizes, "do not sum to 1"),
]
CLAIMS = {check: claim for _, claim, check in families.CHECKS + learners.CHECKS}


@pytest.mark.slow
def test_correct_examples_pass():
    for report in (ts.check_family(Blobs()), ts.check_family(RandomPool()), ts.check_learner(Kernel, [Blobs()])):
        assert {finding.status for finding in report.findings if "density" not in finding.claim} == {"pass"}, report


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["ceiling", "strata"])
def test_optional_method_with_wrong_signature_is_rejected(method_name, monkeypatch):
    monkeypatch.setattr(Blobs, method_name, lambda self: None)
    (failure,) = ts.check_family(Blobs()).failures
    assert failure.detail.startswith(f"{method_name}(split, indices) raised TypeError")


def test_expert_of_a_built_in_environment_is_not_played(monkeypatch):
    family = ts.family("navigation")
    monkeypatch.setattr(type(family), "ceiling", lambda *arguments: pytest.fail("ceiling was called."))
    families.check_ceiling_and_strata(family)


def test_check_learner_accepts_prefixed_options():
    assert ts.check_learner("maml", ["line"], {"learner.inner_steps": 2})


def test_inflated_density_is_rejected():
    (failure,) = ts.check_learner(InflatedDensity, ["line"]).failures
    assert "integrates to 2.72" in failure.detail


def test_every_check_and_invariant_has_a_defective_example():
    assert {check for _, check, _ in DEFECTIVE_FAMILIES + DEFECTIVE_LEARNERS} | {
        learners.check_density_normalization
    } == set(CLAIMS)
    assert {number for number, _, _ in families.CHECKS + learners.CHECKS} == set(range(1, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "check", "message"), DEFECTIVE_FAMILIES, ids=[case[0].defect for case in DEFECTIVE_FAMILIES]
)
def test_defective_family_is_rejected(family, check, message):
    assert message in {finding.claim: finding.detail for finding in ts.check_family(family).failures}[CLAIMS[check]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defect", "check", "message"), DEFECTIVE_LEARNERS, ids=[case[0] for case in DEFECTIVE_LEARNERS]
)
def test_defective_learner_is_rejected(defect, check, message):
    report = ts.check_learner(Kernel, [Blobs()], {"defect": defect})
    assert message in {finding.claim: finding.detail for finding in report.failures}[CLAIMS[check]]


def test_check_refuses_an_object_with_the_function_to_use():
    with pytest.raises(ts.UsageError, match=r"got a Blobs\. Use check_family"):
        ts.check(Blobs())


def test_malformed_sampling_units_fail():
    @dataclass(frozen=True)
    class MalformedUnits(Blobs):
        def get_sampling_units(self, split, indices):
            return torch.zeros(1, dtype=torch.int64)

    with pytest.raises(ts.UsageError, match="get_sampling_units"):
        families.check_spec_conformance(MalformedUnits())
