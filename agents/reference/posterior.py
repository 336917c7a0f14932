"""The Bayes-optimal predictor, which gives the performance ceiling for regression."""

from tasksuite.agents.reference.evidence_recorder import EvidenceRecorder
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Query
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.priors import CurvePrior


class Posterior(EvidenceRecorder):
    """The Bayesian posterior predictive distribution. It knows the family's prior over curves, but not the task."""

    requirements = Requirements("a public prior over curves", prior=CurvePrior)

    def predict(self, state: tuple[Evidence, ...], query: Query) -> Prediction:
        assert isinstance(self.spec.prior, CurvePrior)
        (support,) = state
        support_x = support.x.squeeze(-1).double()
        support_y = support.y.squeeze(-1).double()
        query_x = query.x.squeeze(-1).double()
        return self.spec.prior.compute_posterior(support_x, support_y, support.mask, query_x)
