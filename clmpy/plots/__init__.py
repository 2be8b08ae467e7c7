"""Figures of a fit from `clm` or `clmm`. They need matplotlib, which is the extra `plot`.

Each function takes `ax=`, with an Axes for each panel, and returns the Axes if there is one panel
and otherwise the Figure.
"""

from clmpy.plots.densities import latent
from clmpy.plots.estimates import coefficients, profiles, random_effects, slices
from clmpy.plots.means import marginal_means, probabilities
from clmpy.plots.proportions import observed, stacked
from clmpy.plots.residual_checks import diagnostics, qq, residuals

__all__ = [
    "coefficients",
    "diagnostics",
    "latent",
    "marginal_means",
    "observed",
    "probabilities",
    "profiles",
    "qq",
    "random_effects",
    "residuals",
    "slices",
    "stacked",
]
