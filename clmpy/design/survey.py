"""`Survey`, and its columns as they are read from the data."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, as_numbers, missing
from clmpy.design.source import Source, shape_of
from clmpy.errors import ClmError, check_choice, quote
from clmpy.numerics.arrays import Floats, Mask

_ROLES = ("weights", "cluster", "strata", "fpc", "domain")
_MOST_RATIO = 1.9  # between the replicates' mean total weight and the full sample's


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """A survey's sampling design, for `survey=` in `clm` and `clmm`.

    Columns are given by name, or as arrays with a value for each row of the data.

    Parameters
    ----------
    weights : str or array
        Sampling weights. Their scale does not matter. With `group_weights`, they are each row's
        weight within its innermost group. A row whose weight is missing is not in the sample.
    cluster : str or array, optional
        The first-stage unit; its labels may repeat across strata. By default each row is a unit,
        or in `clmm` each outermost group.
    strata : str or array, optional
    fpc : str or array, optional
        The finite-population correction: the number of units in the stratum's population, or
        the share of them that was sampled.
    domain : str or array, optional
        True for the rows to fit. The others stay in the design, as the standard errors need.
    lonely : {"raise", "center"}
        What to do with a stratum that has one unit: "center" takes its deviation from the mean
        of all the units, which is conservative.
    replicates : list of str, or array of shape (rows, replicates), optional
        Replicate weights, each complete with the sampling weight and any `group_weights`. They
        replace `cluster`, `strata` and `fpc`, and a few may be negative. Deviations are taken from
        the mean of the replicates' estimates.
    scale : float or sequence of float, optional
        What multiplies the replicates' squared deviations. With R replicates it is (R - 1) / R
        for the jackknife, 1 / R for BRR, 1 / (R (1 - k)²) for Fay's method, 4 / R for successive
        differences and 1 / (R - 1) for the bootstrap. A stratified jackknife has one for each.
    group_weights : dict, optional
        In `clmm`, by grouping factor: each group's weight, given the groups around it. The fit
        scales the weights within each group to a mean of 1.

    Examples
    --------
    >>> Survey("weight", cluster="psu", strata="stratum")
    Survey(weights='weight', cluster='psu', strata='stratum')
    """

    weights: Any
    _: KW_ONLY
    cluster: Any = None
    strata: Any = None
    fpc: Any = None
    domain: Any = None
    lonely: str = "raise"
    replicates: Any = None
    scale: Any = None
    group_weights: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("lonely", self.lonely, ["raise", "center"])
        if self.weights is None:
            raise ClmError("A Survey needs weights. If they are equal, give a column of ones.")
        if not isinstance(self.group_weights, Mapping | None):
            raise ClmError("group_weights= must be a dict, such as {'school': 'school_weight'}.")
        vars(self).update(deepcopy(vars(self)))
        if self.replicates is None:
            if self.scale is not None:
                raise ClmError("A Survey's scale= is for replicates=. Leave it out.")
            return
        if any(value is not None for value in (self.cluster, self.strata, self.fpc)):
            raise ClmError("replicates= replace cluster=, strata= and fpc=. Leave those out.")
        if (count := len(self._replicate_columns())) < 2:
            raise ClmError("replicates= must list two or more columns of replicate weights.")
        scale = np.asarray(self.scale)
        if (
            scale.dtype.kind not in "fiu"
            or scale.shape not in [(), (count,)]
            or not (np.isfinite(scale).all() and scale.min() >= 0 and scale.any())
        ):
            raise ClmError(
                "replicates= need scale=, a positive number or one for each, which the survey's "
                f"documentation gives: {count - 1}/{count} for the jackknife, 1/{count} for BRR, "
                f"4/{count} for successive differences, or 1/{count - 1} for the bootstrap."
            )

    def __repr__(self) -> str:
        given = ((f.name, v) for f in fields(self) if (v := getattr(self, f.name)) is not f.default)
        shown = (f"{k}={v!r}" if np.isscalar(v) else f"{k}=..." for k, v in given)
        return f"Survey({', '.join(shown)})"

    def _replicate_columns(self) -> list[Any]:
        if isinstance(self.replicates, list | tuple):
            return list(self.replicates)
        if isinstance(self.replicates, pd.DataFrame):  # whose columns are aligned by index
            return [column for _, column in self.replicates.items()]
        rank = 0 if self.replicates is None else len(shape_of(self.replicates))
        return list(np.asarray(self.replicates).T) if rank else []

    def _columns(self) -> Iterator[tuple[str, Any]]:
        """Yield the role of each column, and its name or array."""
        yield from ((role, v) for role in _ROLES if (v := getattr(self, role)) is not None)
        yield from ((f"replicates[{k}]", v) for k, v in enumerate(self._replicate_columns()))
        yield from ((f"group_weights[{k}]", v) for k, v in (self.group_weights or {}).items())


def named_columns(argument: Any) -> list[str]:
    """List the columns that an argument names, if it is a name or a `Survey`."""
    values = [v for _, v in argument._columns()] if isinstance(argument, Survey) else [argument]
    return [value for value in values if isinstance(value, str)]


def has_arrays(survey: Survey) -> bool:
    """Return whether any of a survey's columns came as an array."""
    return not all(isinstance(value, str) for _, value in survey._columns())


@dataclass(frozen=True)
class SurveyColumns:
    """A survey's columns for all N rows of the data, whether they are fitted or not."""

    given: Survey
    names: dict[str, str]  # by role, for messages
    weights: Floats  # overall; NaN in rows that are not in the sample
    cluster: Factor | None
    strata: Factor | None
    fpc: Floats | None
    domain: Floats | None  # 0, 1 or NaN
    replicates: Floats | None  # (R, N)
    group_weights: dict[str, Floats]
    # The model's columns, if rows were left out: their groups are units too.
    variables: Mapping[str, Column] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source, survey: Survey) -> "SurveyColumns":
        """Read the columns, and check what can be checked row by row."""
        given = dict(survey._columns())
        names = {role: value if isinstance(value, str) else role for role, value in given.items()}
        read = {role: source.aligned(role, value) for role, value in given.items()}

        def numbers(role: str) -> Floats:
            values = np.array(as_numbers(names[role], read[role]))
            # Calibration makes some published replicate weights negative.
            checked_weights(names[role], abs(values) if role.startswith("replicates") else values)
            return values

        def stacked(prefix: str) -> list[Floats]:
            return [numbers(role) for role in read if role.startswith(prefix)]

        weights = within = numbers("weights")
        by_group = dict(zip(survey.group_weights or {}, stacked("group_weights"), strict=True))
        for role in read.keys() - {"weights", "domain"}:
            gaps = missing(read[role])
            if gaps is not None and (count := np.count_nonzero(gaps & (weights > 0))):
                raise ClmError(
                    f"{names[role]!r} is missing in {count:,} rows that have a weight, so their "
                    "place in the design is unknown. Fill it in, or drop those rows."
                )
        for own in by_group.values():
            weights = weights * np.nan_to_num(own)
        replicates = None
        if survey.replicates is not None:
            replicates = np.nan_to_num(stacked("replicates"))
            _check_replicates(replicates, weights, within)
        cluster, strata = (as_factor(read[r]) if r in read else None for r in ("cluster", "strata"))
        fpc = np.array(as_numbers(names["fpc"], read["fpc"])) if "fpc" in read else None
        domain = _indicator(names["domain"], read["domain"]) if "domain" in read else None
        return cls(survey, names, weights, cluster, strata, fpc, domain, replicates, by_group)

    @property
    def sampled(self) -> Mask:
        """The rows that have a place in the design."""
        known = ~np.isnan(self.weights)
        for factor in filter(None, [self.cluster, self.strata]):
            known &= factor.codes >= 0
        return known if self.fpc is None else known & ~np.isnan(self.fpc)

    @property
    def required(self) -> dict[str, Column]:
        """The columns in which a missing value drops the row."""
        found = {role: getattr(self, role) for role in _ROLES}
        return {self.names[role]: column for role, column in found.items() if column is not None}

    @property
    def n_outside(self) -> int:
        """The number of rows outside the domain."""
        return 0 if self.domain is None else int(np.count_nonzero(self.domain == 0))


def checked_weights(name: str, weights: Floats) -> Floats:
    """Refuse negative and infinite weights."""
    if (bad := weights[(weights < 0) | (weights == np.inf)]).size:
        raise ClmError(
            f"Weights must be finite and not negative, but {name!r} holds "
            f"{quote(np.unique(bad).tolist())}. Correct or drop those rows."
        )
    return weights


def _check_replicates(replicates: Floats, weights: Floats, within: Floats) -> None:
    """Refuse replicates that do not vary about the overall weights."""
    if replicates[:, weights == 0].any():
        raise ClmError(
            "Some rows have replicate weights but a sampling weight of zero. Check that the "
            "replicates belong to these weights."
        )
    if not (counted := weights > 0).any():
        return
    mean, own = replicates.mean(axis=0)[counted], weights[counted]
    # The totals do not reveal multipliers if the weights have a mean of 1, but the rows do.
    off, *others = (np.abs(mean - centre).sum() for centre in (own, 1, within[counted]))
    if off > 2 * min(others) or not 1 / _MOST_RATIO < mean.sum() / own.sum() < _MOST_RATIO:
        raise ClmError(
            "A row's replicate weights should average about its overall sampling weight, and these "
            "do not. If they are multipliers, multiply each by the sampling weights, and by any "
            "group weights."
        )


def _indicator(name: str, column: Column) -> Floats:
    factor = as_factor(column).compact()
    if others := [level for level in factor.levels if level not in (0, 1)]:
        raise ClmError(
            f"The domain {name!r} must be True or False, but it holds {quote(others)}. Make it a "
            "comparison, such as data['age'] >= 65."
        )
    return as_numbers(name, factor)
