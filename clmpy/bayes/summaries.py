"""What is said of draws: means, sds, highest-density intervals, and ArviZ's diagnostics."""

import math

import numpy as np
import pandas as pd

from clmpy.bayes.sampling import extra
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value

COLUMNS = ["estimate", "std_error", "lower", "upper"]
_WORST_R_HAT, _LEAST_ESS = 1.01, 100


def described(draws: Floats, alpha: float) -> Floats:
    """Reduce the first axis to `COLUMNS`, on a last one. The HDI is the narrowest interval."""
    critical_value(alpha)  # for its check
    ordered = np.sort(draws, axis=0)
    reach = min(math.floor((1 - alpha) * len(draws)), len(draws) - 1)
    first = (ordered[reach:] - ordered[: len(draws) - reach]).argmin(axis=0)[None]
    lower, upper = (np.take_along_axis(ordered, end, axis=0)[0] for end in (first, first + reach))
    return np.stack([draws.mean(axis=0), draws.std(axis=0, ddof=1), lower, upper], axis=-1)


def diagnosed(draws: Floats, chains: int) -> pd.DataFrame:
    """Give each column's bulk `ess` and rank-normalised split `r_hat`, if it moves."""
    arviz, result = extra("arviz"), np.full((draws.shape[1], 2), np.nan)
    for j in np.flatnonzero(np.ptp(draws, axis=0) > 0):
        by_chain = draws[:, j].reshape(chains, -1)
        # ArviZ wants two chains, and the halves of a lone one will do.
        compared = by_chain if chains > 1 else draws[: len(draws) // 2 * 2, j].reshape(2, -1)
        with np.errstate(all="ignore"):
            result[j] = arviz.ess(by_chain), arviz.rhat(compared)
    return pd.DataFrame(result, columns=["ess", "r_hat"])


def troubles(diagnostics: pd.DataFrame, divergences: int) -> list[str]:
    """List the reasons to doubt a run."""
    found = []
    if divergences:
        found.append(
            f"{divergences:,} of the sampler's trajectories diverged, so it may have missed part "
            "of the posterior. Raise target_accept, to 0.99 say, or use firmer priors."
        )
    r_hat, ess = diagnostics["r_hat"], diagnostics["ess"]
    if r_hat.max() > _WORST_R_HAT or ess.min() < _LEAST_ESS:
        found.append(
            f"The chains have not mixed: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()!r}, and "
            f"the effective sample size is {ess.min():.0f} for {ess.idxmin()!r}. R-hat should be "
            f"below {_WORST_R_HAT}, and the size above {_LEAST_ESS}. Take more draws."
        )
    return found
