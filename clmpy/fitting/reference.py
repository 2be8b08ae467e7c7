"""The distribution to which a fit's test statistics are referred."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from clmpy.numerics.arrays import Floats


class Adjustment(NamedTuple):
    """What turns a normal or χ² test into a t or F test.

    estimate / (inflation × std_error) is referred to t(den_df). A Wald statistic on q degrees of
    freedom, divided by q × inflation², is referred to F(q, den_df). Both are NaN where there is no
    test.
    """

    inflation: Floats
    den_df: Floats


class Reference(ABC):
    """A small-sample reference distribution. A fit that has none uses the normal and χ².

    Attributes
    ----------
    description : one line for the summary, which names the method
    no_test : the note on a row whose adjustment is NaN
    """

    description: str
    no_test: str

    @abstractmethod
    def each(self, gradients: Floats) -> Adjustment:
        """Adjust k separate estimates, given their (k, p) gradients along `Fit.axes`."""

    @abstractmethod
    def joint(self, gradients: Floats) -> Adjustment:
        """Adjust one test of q estimates together, given their (q, p) gradients; shapes are ()."""


def principal_contrasts(gradients: Floats, first: Floats, second: Floats) -> Floats:
    """Rewrite a hypothesis as contrasts that are uncorrelated under two (p, p) covariances.

    They do not depend on how the hypothesis was written. Those with no variance under the first
    covariance, as under separation, are left out.
    """
    basis = np.linalg.qr(gradients.T)[0].T
    values, vectors = np.linalg.eigh(basis @ first @ basis.T)
    kept = values > 1e-12 * np.abs(first).max()
    white = (vectors[:, kept] / np.sqrt(values[kept])).T @ basis
    return eigh(white @ second @ white.T)[1].T @ white if len(white) else white


def variances(gradients: Floats, covariance: Floats) -> Floats:
    """Return g′Vg for each line g."""
    return np.einsum("kp,kp->k", gradients @ covariance, gradients)
