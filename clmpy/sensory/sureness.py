"""A-not-A, binary or with sureness.

The reference is perceived as N(0, 1) and a test product as N(d′, σ²).
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.api import clm
from clmpy.design.columns import Column, Factor, as_factor, label
from clmpy.design.design import Design
from clmpy.design.reading import source_columns
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, ClmWarning, check_choice, quote
from clmpy.numerics.arrays import Floats, Indices
from clmpy.results.results import Result
from clmpy.sensory import figures
from clmpy.sensory.counts import Counts, read_groups
from clmpy.sensory.estimands import LOG, NORMAL, PROBIT, Estimand, row_name
from clmpy.sensory.figures import Diagram, Percept
from clmpy.sensory.fits import Condition, Function, Panel, ProbitFit, RandomQuantity
from clmpy.sensory.results import PanelResult, resolve_method

_ROC_CRITERIA = np.r_[np.inf, np.linspace(5, -5, 401), -np.inf]


class Products(NamedTuple):
    """The reference, then the test products."""

    name: str
    conditions: dict[str, Condition]
    counts: Floats  # (products, levels)
    others: list[Variable]  # the predictors that the product does not determine


class ANotAResult(PanelResult):
    """The result of `a_not_a`."""

    _title = "A-not-A Thurstonian model"

    def __init__(self, *common: Any, panel: Panel | None, counts: Floats | None) -> None:
        super().__init__(*common, panel=panel)
        self._counts = counts

    def roc(self) -> pd.DataFrame:
        """Return each test product's fitted ROC curve, from (0, 0) to (1, 1).

        Returns
        -------
        DataFrame
            `product`, `false_alarm_rate` and `hit_rate`: the probabilities that the reference and
            the product are rated above a criterion.
        """
        figures.require_finite(percepts := self._diagrams[0].percepts[1:])
        curves = [
            {
                "product": percept.label,
                "false_alarm_rate": NORMAL.sf(_ROC_CRITERIA),
                "hit_rate": NORMAL.sf((_ROC_CRITERIA - percept.mean) / percept.sd),
            }
            for percept in percepts
        ]
        return pd.concat(map(pd.DataFrame, curves), ignore_index=True)

    def plot_roc(self, ax: Any = None) -> Any:
        """Draw the ROC curves, with the observed rates if the product is the model's only term.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw.

        Returns
        -------
        Axes
        """
        products, observed = [percept.label for percept in self._diagrams[0].percepts[1:]], None
        aucs = {p: self._rows[row_name("auc", p, len(products))].estimate for p in products}
        if (counts := self._counts) is not None:
            observed = 1 - counts.cumsum(axis=1)[:, :-1] / counts.sum(axis=1, keepdims=True)
        return figures.roc_curves(self.roc(), aucs, observed, ax)


def a_not_a(
    reference: Any,
    test: Any = None,
    unequal_variance: bool = False,
    *,
    product: str | None = None,
    baseline: Any = None,
    respondent: str | None = None,
    alpha: float = 0.05,
    method: str | None = None,
) -> ANotAResult:
    """Estimate d-prime and the area under the ROC curve from an A-not-A test.

    Parameters
    ----------
    reference, test : list, Series or dict
        The count of each level, from "sure that it is the reference" to "sure that it is
        not". In a binary test those are the counts of "A" and of "not A". In their place give
        one table, with a row for each product, or one probit fit such as
        ``clm("sureness ~ product", data, link="probit")``.
    unequal_variance : bool
        Give each test product its own sd, for counts. In a fit, ``scale=`` does this.
    product : str, optional
        The fit's product factor. By default, its first predictor.
    baseline : optional
        The level or row that is the reference. By default the first, or the one that the fit's
        treatment contrasts name.
    respondent : str, optional
        The grouping factor that identifies assessors. By default, the fit's first.
    alpha : float
        The intervals have the confidence level 1 - alpha.
    method : {"profile", "wald"}, optional
        For limits and tests. By default profile, unless the fit has a robust covariance.

    Returns
    -------
    ANotAResult
        Its `table` has the rows `d_prime`, `sigma` if variances are unequal, and `auc`; with
        several test products, ``d_prime[name]`` and so on. A mixed fit adds `sd_scale_use` for a
        random intercept and `sd_d_prime` for a random product effect.

    Examples
    --------
    >>> a_not_a([10, 10], [3, 17]).table[["estimate", "lower", "upper"]].round(3)
             estimate  lower  upper
    d_prime     1.036  0.190  1.933
    auc         0.768  0.553  0.914
    """
    if not isinstance(reference, Result):
        counts = read_groups(reference, test, ("reference", "test"))
        probit, notes = _fit_counts(counts, unequal_variance), [str(counts)]
    elif test is not None or unequal_variance:
        raise ClmError(
            "A fit already holds the test products and their variances, so give it alone. For "
            "unequal variances, refit with the product in scale=."
        )
    else:
        probit = ProbitFit(reference._analysis)
        notes = list(probit.notes())
    formulas, method = probit.analysis.formulas, resolve_method(method, probit.robust)
    if formulas.location.offsets or formulas.scale.offsets:
        raise ClmError("An offset may hold part of a product's d-prime. Refit without it.")
    products, panel = find_products(probit, product, baseline), Panel.of(probit, respondent)
    (name, origin), *tests = products.conditions.items()
    log_unit = probit.linear("scale", origin.scale)

    def unit(x: Any) -> Any:
        return np.exp(-log_unit(x))

    found = {p: _compared(probit, origin, condition, unit, p) for p, condition in tests}
    rows = {
        row_name(quantity, p, len(tests)): own[quantity]
        for quantity in ("d_prime", "sigma", "auc")
        for p, (own, _) in found.items()
        if quantity in own
    }
    quantities = {
        row_name("d_prime", p, len(tests)): quantity for p, (_, quantity) in found.items()
    }
    if panel:
        scale_use = RandomQuantity(lambda _x: 0.0, unit, origin.effects)
        for term, quantity in (quantities | {"scale_use": scale_use}).items():
            rows |= panel.add(term, quantity)
    percepts = [Percept(name, 0, 1)] + [
        Percept(p, own["d_prime"].value, own["sigma"].estimate if "sigma" in own else 1)
        for p, (own, _) in found.items()
    ]
    diagram = _diagram(probit, origin, percepts, unit)
    notes += _notes(probit, products, panel)
    observed = None if panel or products.others else products.counts
    return ANotAResult(
        rows, quantities, [diagram], notes, alpha, method, panel=panel, counts=observed
    )


def _fit_counts(counts: Counts, unequal_variance: bool) -> ProbitFit:
    if unequal_variance and np.count_nonzero(counts.values.sum(axis=0)) < 3:
        raise ClmError(
            "Two levels give one point of the ROC curve, which cannot show both d-prime and "
            "sigma. Use unequal_variance=False, or a sureness scale."
        )
    product, level = np.nonzero(counts.values)
    data = {
        "product": pd.Categorical.from_codes(product, counts.rows),
        "response": pd.Categorical.from_codes(level, counts.labels, ordered=True),
    }
    scale, weights = "product" if unequal_variance else None, counts.values[product, level]
    with warnings.catch_warnings():  # of separation, which the table reports as an infinite d′
        warnings.simplefilter("ignore", ClmWarning)
        fit = clm(
            "response ~ product",
            data,
            scale=scale,
            link="probit",
            weights=weights,
            weight_type="frequency",
            levels=counts.labels,
        )
    return ProbitFit(fit._analysis)


def _compared(
    probit: ProbitFit, origin: Condition, test: Condition, unit: Function, name: str
) -> tuple[dict[str, Estimand], RandomQuantity]:
    """Estimate d′, σ and AUC = Φ(d′ / √(1 + σ²)) for one product against the reference."""
    gap = Condition(*(own - other for own, other in zip(test, origin, strict=True)))
    columns = {part: getattr(gap, part)[:, None] for part in ("location", "scale", "nominal")}
    row = replace(probit.design.rows.take(slice(1)), **columns)
    if not probit.fit.estimable(row).all():
        raise ClmError(
            f"The fit cannot distinguish {name!r} from the reference, as other terms are "
            "confounded with the product. Drop those terms, or name the product with product=."
        )
    shift, log_sigma = probit.linear("location", gap.location), probit.linear("scale", gap.scale)
    if np.isnan(probit.error(log_sigma)):
        raise ClmError(
            f"The data give no finite sigma for {name!r}, and so no d-prime: it and the "
            "reference share too few of the ratings. Assume equal variances."
        )

    def d_prime(x: Any) -> Any:
        return shift(x) * unit(x)

    def area(x: Any) -> Any:
        return d_prime(x) / np.sqrt(1 + np.exp(2 * log_sigma(x)))

    own = {"d_prime": probit.estimand(d_prime, null=0.0), "auc": probit.estimand(area, PROBIT)}
    if gap.scale.any():
        own["sigma"] = probit.estimand(log_sigma, LOG, null=0.0)
    return own, RandomQuantity(d_prime, unit, gap.effects)


def _diagram(
    probit: ProbitFit, origin: Condition, percepts: list[Percept], unit: Function
) -> Diagram:
    at, labels = probit.linearised, probit.design.observations.response.labels
    cuts = origin.nominal @ at.cuts.value - origin.location @ at.location.value
    levels = [labels[k] for k in probit.fit.placed_levels]
    axis_label = "Perceived intensity, in sds of the reference"
    return Diagram(percepts, cuts * unit(probit.fit.x), levels, axis_label)


def _notes(probit: ProbitFit, products: Products, panel: Panel | None) -> Iterator[str]:
    reference, *tests = products.conditions
    held = f", at {probit.described_origin(products.others)}" if products.others else ""
    yield f"{products.name}: {quote(tests)} against the reference {reference!r}{held}."
    if panel:
        yield from panel.notes()
        if list(panel.quantities) in ([], ["scale_use"]):
            yield f"For individual d-primes, fit (1 + {products.name} | {panel.name})."


def two_or_more_levels(design: Design, variable: Variable) -> Factor:
    """Return a predictor as a factor. A number counts as one if it takes two values."""
    column = design.observations.predictors[variable]
    if not isinstance(column, Factor) and (column.ndim > 1 or np.unique(column).size > 2):
        raise ClmError(
            f"{variable.name!r} is numeric, so it does not identify products. If its values "
            f"are codes, write C({variable.name})."
        )
    factor = as_factor(column)
    if np.count_nonzero(np.bincount(factor.codes, design.observations.weights)) < 2:
        raise ClmError(
            f"{variable.name!r} has observations at one level only, and a test needs two."
        )
    return factor


def find_products(probit: ProbitFit, product: str | None, baseline: Any) -> Products:
    """Find the product factor, which is by default the formula's first predictor."""
    design, formulas = probit.design, probit.analysis.formulas
    observations = design.observations
    variable = _variable(design, product)
    factor = two_or_more_levels(design, variable)
    rows = np.flatnonzero(observations.weights)
    codes, first = np.unique(factor.codes[rows], return_index=True)
    example = np.zeros(len(factor.levels), dtype=np.intp)
    example[codes] = rows[first]
    # A predictor that is constant within products, such as test against reference, goes with them.
    tied = [
        v
        for v, c in observations.predictors.items()
        if _equal(c, rows, example[factor.codes[rows]])
    ]
    if shifting := [t.name for t in formulas.nominal.terms if t.members & set(tied)]:
        raise ClmError(
            f"The nominal effect of {quote(shifting)} gives each product its own criteria, so "
            "there is no one d-prime. Use scale= for unequal variances."
        )
    order = {label(factor.levels[code]): code for code in codes}
    if baseline is None:
        origin = (
            probit.origin(variable) if observations.predictors[variable] is factor else np.ones(2)
        )
        baseline = factor.levels[codes[(origin[codes] == 1).argmax()]]
    check_choice("baseline", label(baseline), order)
    order = {label(baseline): 0} | order
    counts = np.zeros((len(factor.levels), len(observations.response.levels)))
    np.add.at(counts, (factor.codes, observations.level), observations.weights)
    conditions = {n: probit.condition(dict.fromkeys(tied, example[c])) for n, c in order.items()}
    others = [v for v in observations.predictors if v not in tied]
    return Products(variable.name, conditions, counts[list(order.values())], others)


def _variable(design: Design, product: str | None) -> Variable:
    """Look a predictor up by its name or its column's."""
    variables = [v for term in design.formulas.location.terms for v in term.variables]
    if not variables:
        raise ClmError("A-not-A needs the product in the formula, as in 'sureness ~ product'.")
    if product is None:
        return variables[0]
    expressions = design.observations.expressions
    known = {name: v for v in variables[::-1] for name in source_columns([v], expressions)}
    known |= {variable.name: variable for variable in variables}
    check_choice("product", product, known)
    return known[product]


def _equal(column: Column, these: Indices, those: Indices) -> bool:
    values = column.codes if isinstance(column, Factor) else column
    return np.array_equal(values[..., these], values[..., those])
