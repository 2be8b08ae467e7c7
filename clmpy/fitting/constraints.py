"""The linear constraints on a search: cut-points in order, and parameters within their bounds.

The likelihood itself keeps the two cut-points of an observed level apart. Nominal effects,
guessing and unused levels escape that, and then the maximum may lie where two cut-points meet.
"""

import numpy as np

from clmpy.fitting.problem import ScaledProblem
from clmpy.numerics.arrays import Floats

# Tied cut-points stay this far apart, relative to the largest, so that rounding cannot cross them.
_MARGIN = 1e-12


class Constraints:
    """A problem's constraints, in the form that `newton.maximize` takes."""

    def __init__(self, problem: ScaledProblem) -> None:
        self._model = model = problem.model
        # A concave likelihood levels off long before any bound. An active constraint needs the
        # information in full, so a banded model has none.
        concave = model.size == model.n_linear and model.family.log_concave
        bounded = not (concave or model.banded)
        self._bounds = model.by_parameter("bound") if bounded else None
        self._patterns = None  # (1 + r, m): the nominal columns at which cut-points could cross
        if model.n_nominal > 1 and model.thresholds.n_cuts > 1:
            self._patterns = problem.data.nominal_patterns()
        elif model.thresholds.n_cuts > 1 and (
            model.family.guessing != 0 or not problem.counts.all()
        ):
            self._patterns = np.ones((1, 1))

    def gaps(self, x: Floats) -> Floats:
        """Return the (gaps, patterns) distances between cut-points that could cross."""
        if self._patterns is None:
            return np.empty((0, 0))
        return np.diff(self._model.cut_table(x), axis=1).T @ self._patterns

    def feasible(self, x: Floats, interior: Floats) -> Floats:
        """Return the last feasible point on the way from an interior one to `x`."""
        return interior + (x - interior) * self.max_step(interior, x - interior)[0]

    def hold_at(self, x: Floats) -> bool:
        """Say whether a point is feasible."""
        within = self._bounds is None or (np.abs(x) <= self._bounds * (1 + _MARGIN)).all()
        return bool(within and self.gaps(x).min(initial=0) >= 0)

    def max_step(self, x: Floats, step: Floats) -> tuple[float, Floats | None]:
        """See `newton.MaxStep`."""
        fraction, normal = 1.0, None
        if self._bounds is not None and (np.abs(x + step) > self._bounds).any():
            slack = self._bounds - np.sign(step) * x
            slack[slack < _MARGIN * self._bounds] = 0
            fractions = np.divide(slack, np.abs(step), out=np.ones(x.size), where=step != 0)
            fraction = min(fraction, fractions[j := fractions.argmin()])
            normal = -np.sign(step[j]) * np.eye(1, x.size, j)[0]
        if self._patterns is not None and fraction:
            margin = self._margin(x) + self._margin(step)
            if self.gaps(x + step).min() < margin:
                slack, closing = self.gaps(x) - margin, -self.gaps(step)
                slack[slack < margin] = 0
                closes = closing > 1e-3 * self._margin(step) + 1e-300  # by more than rounding
                fractions = np.divide(slack, closing, out=np.ones(slack.shape), where=closes)
                fraction = min(fraction, fractions.min())
                # Of the gaps that are closed already, take the one that would be overrun furthest.
                normal = self._gap_normal(int(np.where(fractions == 0, closing, 0).argmax()))
        return float(fraction), None if fraction else normal

    def _margin(self, x: Floats) -> float:
        return _MARGIN * float(np.abs(x[self._model.layout.thresholds]).max())

    def _gap_normal(self, place: int) -> Floats:
        """Return the gradient of one gap, by its index in the flattened `gaps`."""
        assert self._patterns is not None
        model, (gap, pattern) = self._model, divmod(place, self._patterns.shape[1])
        basis, normal = model.thresholds.basis, np.zeros(model.size)
        by_threshold = basis[gap + 1] - basis[gap]
        normal[model.layout.thresholds] = np.kron(self._patterns[:, pattern], by_threshold)
        return normal
