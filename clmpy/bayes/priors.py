"""The priors, as the caller states them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.inference.anchoring.anchors import Anchoring, is_number

Pair = tuple[float, float]

_PAIRS = {
    "intercept": ("(mean, sd) with sd above 0", lambda _, sd: sd > 0),
    "sigma": ("(low, high) with 0 ≤ low < high", lambda low, high: 0 <= low < high),
    "shape": ("(mean, sd) with sd above 0", lambda _, sd: sd > 0),
    "guessing": ("two numbers above 0", lambda a, b: min(a, b) > 0),
}


@dataclass(frozen=True, kw_only=True)
class Priors:
    """Priors on the rating metric, for standardised predictors. K is the number of levels.

    The first four and `guessing` are by default those of Kruschke's chapter 23. Where a default
    is None, it depends on K, and is stretched with the metric if the anchors are moved.

    Parameters
    ----------
    intercept : (mean, sd)
        Normal, for the latent mean at the predictors' means. By default ((1 + K) / 2, K).
    slope : float
        The sd of each slope's normal prior about zero. By default K.
    sigma : (low, high)
        Uniform. Where scale terms only tell groups apart, it holds for each group's sigma. By
        default (K / 1000, 10 K).
    cuts : float
        The sd of inner cut-point k's normal prior about k + 0.5, cut off so that the cut-points
        stay in order. By default 2.
    scale : float
        The sd of each other scale effect's normal prior about zero.
    shape : (mean, sd)
        Normal, for the log of the t link's df, the log of Aranda-Ordaz's λ, or log-gamma's λ. By
        default (log 10, 1) for t, and (0, 1) for the others.
    guessing : (a, b)
        Beta.
    sd : float
        The scale of each random effect's half-normal prior on its sd. By default K / 2.
    correlation : float
        η of the LKJ prior on the random effects' correlations; 1 is uniform.
    inclusion : float
        The probability that a term's indicator is on, for `inclusion`.
    """

    intercept: Pair | None = None
    slope: float | None = None
    sigma: Pair | None = None
    cuts: float | None = None
    scale: float = 1.0
    shape: Pair | None = None
    guessing: Pair = (1.0, 9.0)
    sd: float | None = None
    correlation: float = 2.0
    inclusion: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            value: Any = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name in _PAIRS:
                wanted, allows = _PAIRS[field.name]
                pair = list(value) if np.iterable(value) else []
                valid = len(pair) == 2 and all(map(is_number, pair)) and allows(*pair)
            else:
                most = 1 if field.name == "inclusion" else math.inf
                wanted = "a number above 0 and below 1" if most == 1 else "a number above 0"
                valid = is_number(value) and 0 < value < most
            if not valid:
                raise ClmError(f"The prior {field.name}= must be {wanted}, not {value!r}.")


def settled(priors: Any, anchoring: Anchoring) -> Priors:
    """Read `priors=`, and fill in the defaults that depend on the fit."""
    if not isinstance(priors, Priors | Mapping | None):
        raise ClmError(f"priors= must be a bayes.Priors or a dict of its fields, not {priors!r}.")
    given = asdict(priors) if isinstance(priors, Priors) else dict(priors or {})
    for name in given:
        check_choice("priors", name, [field.name for field in fields(Priors)])
    fit = anchoring.analysis.fit
    n_levels = fit.n_levels
    width = float(n_levels * anchoring.step)
    defaults = Priors(
        intercept=(float(anchoring.position((n_levels - 1) / 2)), width),
        slope=width,
        sigma=(width / 1000, width * 10),
        cuts=2 * float(anchoring.step),
        shape=(shaped.prior_mean if (shaped := fit.model.family.shaped) else 0.0, 1.0),
        sd=width / 2,
    )
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})
