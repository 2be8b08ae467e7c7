"""A result's tests and likelihood curves."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.formula import parse_side
from clmpy.design.reading import extend
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError
from clmpy.inference.estimates import listed
from clmpy.results.arguments import callers_namespace

if TYPE_CHECKING:
    from clmpy.report.curves import LikelihoodCurves


class Hypotheses:
    """Tests of terms and of assumptions.

    Each table has `df`, `statistic`, `p_value` and `note`. A row that cannot be computed gives its
    reason in `note`. Refits keep the rows, the random terms and the options of the fit. `test` is
    "LR" by default, or "Wald" if the covariance is robust or clustered.
    """

    _analysis: Analysis

    def anode(self) -> pd.DataFrame:
        """Give the analysis of deviance.

        Returns
        -------
        DataFrame
            The rows `Total`, ``Var(group)``, `Treatment`, each term (type 2) and, for a fixed fit
            whose covariate patterns average five answers or more, `Residual`. The columns
            `smaller` and `larger` name the models that a row compares.
        """
        from clmpy.inference.anode import anode

        return anode(self._analysis)

    def anova(self, type: int = 2, test: str | None = None) -> pd.DataFrame:
        """Test each term.

        Parameters
        ----------
        type : {1, 2, 3}
            After the terms before it; after all that do not contain it; or after all others,
            under sum-to-zero coding with covariates at zero.
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
            A row for each term; those of other parts are called ``scale.x`` and ``nominal.x``.
        """
        from clmpy.inference.terms import term_table

        return term_table(self._analysis, type, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each location term that no other contains.

        Parameters
        ----------
        test : {"LR", "Wald"}, optional
            "LR" also gives each reduced model's `llf` and `aic`.

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.drop_one(self._analysis, test)

    def add1(
        self, scope: str | Sequence[str], data: Any = None, test: str | None = None
    ) -> pd.DataFrame:
        """Test each location term of a scope, unless the scope has a margin of it to add first.

        Parameters
        ----------
        scope : str or list of str
            Terms, such as ``"temp * contact"`` or ``".^2"``; a dot is the model's own terms.
        data : data frame, optional
            The original rows, needed for columns that the fit does not use.
        test : {"LR", "Wald"}, optional
            "LR" also gives each larger model's `llf` and `aic`.

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.add_one(*self._with_scope(scope, data, callers_namespace()), test)

    def nominal_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each term acts alike on all thresholds (proportional odds, for logit).

        Parameters
        ----------
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
            A row for each location or scale term that is not nominal already.
        """
        from clmpy.inference import selection

        return selection.nominal_test(self._analysis, test)

    def scale_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each location term changes the scale too.

        Parameters
        ----------
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.scale_test(self._analysis, test)

    def brant_test(self) -> pd.DataFrame:
        """Test for parallel effects by comparing binary fits at each threshold.

        It cannot keep random, scale or nominal terms; `nominal_test` can.

        Returns
        -------
        DataFrame
            The row `Omnibus`, then each term.
        """
        from clmpy.inference.brant import brant_test

        return brant_test(self._analysis)

    def wald_test(self, hypothesis: Any) -> pd.DataFrame:
        """Test linear equations in `params` jointly.

        Parameters
        ----------
        hypothesis : str, list of str, dict, array or (array, array)
            Such as ``"temp[T.warm] = 2 * contact[T.yes]"``, with commas between equations; the
            names of terms; or R, or (R, q), for ``R @ params = q``.

        Returns
        -------
        DataFrame
            One row. A single equation also gets the `estimate` of its left less its right side.
        """
        from clmpy.inference.hypothesis import wald_test

        return wald_test(self._analysis, hypothesis)

    def profile(
        self, params: str | Sequence[str] | None = None, alpha: float = 0.001
    ) -> "LikelihoodCurves":
        """Trace the likelihood along each parameter, maximised over the others.

        Parameters
        ----------
        params : str or list of str, optional
            Names as in `conf_int()`. By default, all.
        alpha : float
            The curves reach the limits of the 1 - alpha interval.

        Returns
        -------
        LikelihoodCurves
            With `.table` and `.plot()`.
        """
        from clmpy.inference.profiles import profile_curves

        return profile_curves(self._analysis, params, alpha)

    def slice(
        self, params: str | Sequence[str] | None = None, width: float = 3.0, points: int = 41
    ) -> "LikelihoodCurves":
        """Trace the likelihood along each parameter, with the others held at their estimates.

        Parameters
        ----------
        params : str or list of str, optional
            Names as in `conf_int()`. By default, all that have a standard error.
        width : float
            How far to go on each side, in units of the slice's own curvature.
        points : int
            How many values to take.

        Returns
        -------
        LikelihoodCurves
            With `.table` and `.plot()`.
        """
        from clmpy.inference.slices import slice_table
        from clmpy.report.curves import LikelihoodCurves

        table = slice_table(self._analysis, params, width, points)
        return LikelihoodCurves(table, self._analysis.fit.loglik)

    def _with_scope(
        self, scope: str | Sequence[str], data: Any, namespace: Mapping[str, Any]
    ) -> tuple[Analysis, Sequence[Term]]:
        """Read a scope, and give the fit on observations that hold its variables."""
        from clmpy.inference.terms import including

        analysis, location = self._analysis, self._analysis.formulas.location
        text = " + ".join(listed("scope", scope))
        side = parse_side(text.split("~", 1)[-1], location)
        if not {*side.random, *side.offsets} <= {*location.random, *location.offsets}:
            raise ClmError("A scope holds fixed terms. For others, compare fits with clmpy.anova.")
        wide = including(analysis.formulas, "location", *side.terms)
        if not set(wide.predictors()) <= set(analysis.design.observations.examples.predictors):
            analysis = self._observing(wide, data, namespace)
        return analysis, side.terms

    def _observing(self, wide: Formulas, data: Any, namespace: Mapping[str, Any]) -> Analysis:
        from clmpy.inference.selection import on_observations

        seen = self._analysis.design.observations
        return on_observations(self._analysis, extend(seen, wide, data, namespace))
