"""Posteriors on the rating metric: the fits' own likelihoods, with priors (extra `bayes`)."""

from clmpy.bayes.priors import Priors
from clmpy.bayes.results import Posterior, posterior
from clmpy.bayes.selection import inclusion

__all__ = ["Posterior", "Priors", "inclusion", "posterior"]
