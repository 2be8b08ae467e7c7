"""Checking the options of `clm` and `clmm`."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from clmpy import links
from clmpy.errors import ClmError, check_choice
from clmpy.fitting.control import Control
from clmpy.fitting.problem import ModelOptions
from clmpy.likelihood.thresholds import Thresholds
from clmpy.mixed.rules import rule_for


def read_options(
    *,
    link: Any,
    threshold: Any,
    guessing: Any,
    nAGQ: Any,
    cov_type: Any,
    control: Any,
    clustered: bool,
) -> ModelOptions:
    """Check the options, before any data are read."""
    Thresholds(threshold, 2)
    if guessing is None or isinstance(guessing, bool | np.bool_):
        guessing = None if guessing else 0.0
    elif not (isinstance(guessing, Real) and 0 <= float(guessing) < 1):
        raise ClmError(f"guessing= must be True, or a share from 0 to below 1, not {guessing!r}.")
    is_count = isinstance(nAGQ, Integral) and not isinstance(nAGQ, bool)
    if not (nAGQ not in (0, -1) if is_count else isinstance(nAGQ, str) and nAGQ == "auto"):
        raise ClmError(
            "nAGQ must be 1 (Laplace), a larger whole number (adaptive quadrature), minus such "
            f"a number (plain quadrature) or 'auto', not {nAGQ!r}."
        )
    if cov_type is None:
        cov_type = "cluster" if clustered else "nonrobust"
    check_choice("cov_type", cov_type, ["nonrobust", "robust", "cluster"])
    if clustered != (cov_type == "cluster"):
        raise ClmError(
            f"cov_type={cov_type!r} does not use cluster=. Leave one of the two out."
            if clustered
            else "cov_type='cluster' needs cluster=, the column that names each row's cluster."
        )
    if not isinstance(control, Control | None):
        raise ClmError("control= must be a clmpy.Control(...).")
    rule = rule_for(int(nAGQ)) if is_count else nAGQ
    return ModelOptions(links.get(link), threshold, guessing, rule, cov_type, control or Control())


def callers_namespace() -> Mapping[str, Any]:
    """Give the names that are visible where the calling function was called."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    return ChainMap(frame.f_locals, frame.f_globals) if frame else {}
