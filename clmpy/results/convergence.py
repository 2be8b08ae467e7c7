"""How close a fit is to its maximum."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.report.document import Document, Printable
from clmpy.report.tables import formatted
from clmpy.results.notes import failure_of

_MAX_DENSE = 2_000  # parameters


@dataclass(frozen=True, repr=False)
class Convergence(Printable):
    """How close a fit is to its maximum.

    Attributes
    ----------
    converged : bool
        Whether the estimate is a proper, single maximum.
    message : str
        What is wrong, if anything, in words.
    iterations : int
        Steps taken from the starting values.
    max_gradient : float
        The largest absolute gradient in `table`.
    condition_number : float
        The ratio of the information's extreme eigenvalues, in the units of the data. The search
        runs on standardised columns, so a large value does it no harm. Beyond 2,000 parameters,
        this and the gradient are not computed, and are NaN.
    loglik_error : float
        What one more Newton step would add to the log-likelihood.
    table : DataFrame
        For each parameter: `estimate`, `std_error`, `gradient`, the `error` that one more Newton
        step would remove, and the `correct_decimals` and `significant_digits` that follow.
    """

    converged: bool
    message: str
    iterations: int
    max_gradient: float
    condition_number: float
    loglik_error: float
    table: pd.DataFrame

    def document(self) -> Document:
        """Lay out the report."""
        facts = [
            ("Converged", "yes" if self.converged else "NO"),
            ("Iterations", str(self.iterations)),
            ("Largest gradient", f"{self.max_gradient:.1e}"),
            ("Condition number", f"{self.condition_number:.3g}"),
            ("Log-likelihood error", f"{self.loglik_error:.1e}"),
        ]
        short = {"correct_decimals": "decimals", "significant_digits": "digits"}
        grid = formatted(self.table.rename(columns=short))
        legend = "The error is one more Newton step; decimals and digits count the correct ones."
        return Document("Convergence", facts, [grid], [self.message, legend])


def convergence(analysis: Analysis) -> Convergence:
    """Evaluate the gradient afresh at the estimate, and see what a Newton step would do."""
    fit, covariance = analysis.fit, analysis.fit.model_covariance
    objective = fit.likelihood()
    objective(fit.x)  # a second evaluation refines the conditional modes
    internal_gradient = objective(fit.x).gradient
    step = covariance.times(internal_gradient)
    measured = fit.has_error
    error = np.where(measured, fit.jvp(step[:, None])[:, 0], np.nan)
    gradient, condition = np.full(error.size, np.nan), np.nan
    if 0 < measured.sum() <= _MAX_DENSE:
        jacobian = fit.jvp(np.eye(fit.x.size))[measured]
        values, vectors = np.linalg.eigh(jacobian @ covariance.times(jacobian.T))
        values = np.maximum(values, 1e-17 * values[-1])
        gradient[measured] = vectors @ (error[measured] @ vectors / values)
        condition = values[-1] / values[0]
    with np.errstate(divide="ignore"):
        magnitude = np.ceil(np.log10(np.abs(fit.estimates).clip(1e-300)))
        decimals = np.minimum(np.floor(-np.log10(2 * np.abs(error))), 15 - magnitude.clip(-15))
    columns = {
        "estimate": fit.estimates,
        "std_error": fit.standard_errors,
        "gradient": gradient,
        "error": error,
        "correct_decimals": decimals,
        "significant_digits": (decimals + magnitude).clip(0),
    }
    table = pd.DataFrame(columns, analysis.parameters.names).iloc[analysis.parameters.order]
    return Convergence(
        fit.converged,
        failure_of(analysis) or "The fit converged to a proper maximum.",
        fit.iterations,
        float(table["gradient"].abs().max()),
        float(condition),
        float(internal_gradient @ step / 2),
        table,
    )
