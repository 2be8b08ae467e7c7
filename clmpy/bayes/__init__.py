"""Bayesian inference for a fitted model, on the rating metric (extra `bayes`)."""

from clmpy.bayes.priors import Priors
from clmpy.bayes.results import Posterior, posterior
from clmpy.bayes.selection import inclusion

__all__ = ["Posterior", "Priors", "inclusion", "posterior"]
