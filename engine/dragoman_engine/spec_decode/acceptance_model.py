"""Predicts which draft token is accepted: online multinomial logistic regression, trained by SGD.

The classes are the drafts for one position, plus "none of them" with a logit of 0. A draft's
features are strings that name its sources and its token class; `proposer.py` builds them.
"""

from collections import defaultdict
from math import exp

FeatureWeights = defaultdict[str, float]
"""Log-odds by feature. There are about a hundred features, and none contains request text."""

# The initial weights are a rough ranking. An unlisted feature starts at 0.
PRIOR_WEIGHTS = [
    (4.0, ["forced"]),
    (3.0, ["continuation", "long continuation", "default closer", "partial key", "ngram 32"]),
    (2.0, ["short continuation", "next span", "next value span", "next item span"]),
    (2.0, ["key", "ngram 16", "punctuation after forced"]),
    (1.0, ["fallback value span", "ngram 8", "learned closer", "extends forced", "partial forced"]),
    (-1.0, ["punctuation", "word"]),
]
SHARED_LEARNING_RATE = 0.15
SEQUENCE_LEARNING_RATE = 0.2


def create_prior_weights() -> FeatureWeights:
    priors = {feature: weight for weight, features in PRIOR_WEIGHTS for feature in features}
    return defaultdict(float, priors)


class AcceptanceModel:
    """One sequence's model. Its weights are offsets to the weights that all sequences share."""

    def __init__(self, shared_weights: FeatureWeights) -> None:
        self._shared_weights = shared_weights
        self._sequence_weights: FeatureWeights = defaultdict(float)

    def predict_probabilities(self, draft_features: list[list[str]]) -> list[float]:
        """Return the acceptance probability of each draft for one position. The sum is below 1."""
        shared, offsets = self._shared_weights, self._sequence_weights
        exp_logits = [
            exp(min(sum([shared[feature] + offsets[feature] for feature in features]), 30))
            for features in draft_features
        ]
        normalizer = 1 + sum(exp_logits)
        return [exp_logit / normalizer for exp_logit in exp_logits]

    def update_weights(self, features: list[str], residual: float) -> None:
        """Take a gradient step. `residual` is the label (1 if accepted) minus the prediction."""
        for feature in features:
            self._shared_weights[feature] += SHARED_LEARNING_RATE * residual
            self._sequence_weights[feature] += SEQUENCE_LEARNING_RATE * residual
