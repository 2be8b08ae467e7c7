"""Cumulative link models and cumulative link mixed models for ordinal ratings."""

from importlib import import_module
from types import ModuleType

from clmpy import datasets, links
from clmpy.errors import ClmError, ClmWarning, ConvergenceWarning
from clmpy.fitting.control import Control
from clmpy.results.fitting import clm, clmm
from clmpy.results.results import CLMMResult, CLMResult, anova, bootstrap_anova

__version__ = "0.1.0"
__all__ = [
    "CLMMResult",
    "CLMResult",
    "ClmError",
    "ClmWarning",
    "Control",
    "ConvergenceWarning",
    "anova",
    "bootstrap_anova",
    "clm",
    "clmm",
    "datasets",
    "links",
]


def __getattr__(name: str) -> ModuleType:
    """Load an extension when it is first used."""
    if name not in ("bayes", "plots", "sensory", "sklearn"):
        raise AttributeError(f"module 'clmpy' has no attribute {name!r}")
    return import_module(f"clmpy.{name}")
