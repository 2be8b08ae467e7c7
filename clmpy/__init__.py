"""Cumulative link models and cumulative link mixed models for ordinal ratings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clmpy import datasets, links
from clmpy.api import anova, bootstrap_anova, clm, clmm
from clmpy.design.survey import Survey
from clmpy.errors import ClmError, ClmWarning, ConvergenceWarning
from clmpy.fitting.control import Control
from clmpy.results.results import CLMMResult, CLMResult
from clmpy.results.summary import Summary

if TYPE_CHECKING:
    from clmpy.effects.means import MarginalMeans
    from clmpy.inference.power import power
    from clmpy.pooling.results import PooledResult, pool
    from clmpy.report.curves import LikelihoodCurves
    from clmpy.resampling.bootstrap import Bootstrap
    from clmpy.results.convergence import Convergence

__version__ = "0.1.0"
__all__ = [
    "Bootstrap",
    "CLMMResult",
    "CLMResult",
    "ClmError",
    "ClmWarning",
    "Control",
    "Convergence",
    "ConvergenceWarning",
    "LikelihoodCurves",
    "MarginalMeans",
    "PooledResult",
    "Summary",
    "Survey",
    "anova",
    "bootstrap_anova",
    "clm",
    "clmm",
    "datasets",
    "links",
    "pool",
    "power",
]
_LAZY_NAMES = {
    "Bootstrap": "clmpy.resampling.bootstrap",
    "Convergence": "clmpy.results.convergence",
    "LikelihoodCurves": "clmpy.report.curves",
    "MarginalMeans": "clmpy.effects.means",
    "PooledResult": "clmpy.pooling.results",
    "pool": "clmpy.pooling.results",
    "power": "clmpy.inference.power",
}


def __getattr__(name: str) -> Any:
    """Import extensions, pooling, and the classes that a fit's methods return, on first use."""
    if name in _LAZY_NAMES:
        return getattr(import_module(_LAZY_NAMES[name]), name)
    if name in ("bayes", "plots", "sensory", "sklearn"):
        return import_module(f"clmpy.{name}")
    raise AttributeError(f"module 'clmpy' has no attribute {name!r}")
