"""Cumulative link models and cumulative link mixed models for ordinal ratings."""

from clmpy import datasets, links
from clmpy.errors import ClmError, ClmWarning, ConvergenceWarning
from clmpy.fitting.control import Control
from clmpy.models.fitting import clm, clmm
from clmpy.models.results import CLMMResult, CLMResult, anova

__version__ = "0.1.0"
__all__ = [
    "CLMMResult",
    "CLMResult",
    "ClmError",
    "ClmWarning",
    "Control",
    "ConvergenceWarning",
    "anova",
    "clm",
    "clmm",
    "datasets",
    "links",
]
