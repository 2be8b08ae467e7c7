"""The distribution to which a fit's test statistics are referred."""

from typing import NamedTuple, Protocol

from clmpy.numerics.arrays import Floats


class Adjustment(NamedTuple):
    """What turns a normal or χ² test into a t or F test.

    estimate / (inflation × std_error) is referred to t(den_df). A Wald or likelihood-ratio
    statistic on q degrees of freedom, divided by q × inflation², is referred to F(q, den_df).
    Both are NaN where there is no test.
    """

    inflation: Floats
    den_df: Floats


class Reference(Protocol):
    """A small-sample reference distribution. A fit that has none uses the normal and χ²."""

    @property
    def description(self) -> str:
        """One line for the summary, which names the method."""

    @property
    def no_test(self) -> str:
        """The note on a row whose adjustment is NaN."""

    def each(self, gradients: Floats) -> Adjustment:
        """Adjust k separate estimates, given their (k, p) gradients in the internal parameters."""

    def joint(self, gradients: Floats) -> Adjustment:
        """Adjust one test of q estimates together, given their (q, p) gradients; shapes are ()."""
