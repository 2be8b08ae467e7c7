"""How a quantity differs between the respondents of a mixed fit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.design.columns import label
from clmpy.errors import ClmError, check_choice
from clmpy.numerics.arrays import Floats
from clmpy.sensory.estimands import POSITIVE, Estimand
from clmpy.sensory.fits import Function, ProbitFit


class Trait(NamedTuple):
    """A respondent's own value is mean + unit × (loading @ their effects)."""

    mean: Function
    unit: Function
    loading: Floats


class Panel:
    """One grouping factor of a mixed fit, and the quantities that vary over it."""

    def __init__(self, probit: ProbitFit, respondent: str | None) -> None:
        names = [group.name for group in probit.analysis.formulas.groups]
        self.name = names[0] if respondent is None else respondent
        check_choice("respondent", self.name, names)
        self._probit, self._factor = probit, names.index(self.name)
        self._others = [name for name in names if name != self.name]
        self._own = probit.fit.model.effects_of[self._factor]
        self.traits: dict[str, Trait] = {}

    @classmethod
    def of(cls, probit: ProbitFit, respondent: str | None) -> "Panel | None":
        """Find the respondents, who are by default the first grouping factor."""
        if probit.fit.model.blocks:
            return cls(probit, respondent)
        refuse_respondent(respondent)
        return None

    def add(self, name: str, trait: Trait) -> dict[str, Estimand]:
        """Take a trait on and give the row of its sd, unless the model holds it constant."""
        loading = trait.loading[self._own]
        if not loading.any():
            return {}
        self.traits[name] = trait._replace(loading=loading)

        def sd(x: Any) -> Any:
            spread = loading @ self._probit.fit.scaling.covariance_root(x)[..., self._own, :]
            return trait.unit(x) * np.sqrt((spread * spread).sum(axis=-1))

        # With more effects than one, a zero sd takes correlations with it: `anova` tests that.
        null = 0.0 if len(self._own) == 1 else None
        return {f"sd_{name}": self._probit.estimand(sd, POSITIVE, null)}

    def table(self, z: float) -> pd.DataFrame:
        """Tabulate everyone's own values, with errors that allow for the parameters' too."""
        return pd.concat([self._own_values(name, z) for name in self.traits], ignore_index=True)

    def notes(self) -> Iterator[str]:
        """Say who the respondents are."""
        yield f"Estimates are for the median {self.name!r}."
        if self._others:
            yield (
                f"The sds are between levels of {self.name!r}, and leave out the effects on "
                f"{', '.join(map(repr, self._others))}. respondent= chooses another factor."
            )

    def _own_values(self, name: str, z: float) -> pd.DataFrame:
        fit, at, trait = self._probit.fit, self._probit.linearised, self.traits[name]
        effects = fit.reported_effects[self._factor]
        modes, slopes = (
            effects.modes @ trait.loading,
            trait.loading @ fit.mode_jacobians[self._factor],
        )

        def own(x: Any) -> Any:
            moved = modes + (x - fit.x) @ slopes.T
            return np.expand_dims(trait.mean(x), -1) + np.expand_dims(trait.unit(x), -1) * moved

        unknown = trait.unit(fit.x) ** 2 * (effects.covariances @ trait.loading @ trait.loading)
        tangents = fit.jvp(at.directions, own)
        value = np.where(at.undetermined(tangents, 1.0), np.nan, own(fit.x))
        if np.isnan(value).all():
            raise ClmError(f"The fit does not determine {name}, so nor each respondent's own.")
        error = np.sqrt(at.variance(tangents) + unknown.clip(0))
        levels = self._probit.design.groups[self._factor].levels
        columns = {
            "respondent": [":".join(map(label, v)) if isinstance(v, tuple) else v for v in levels],
            "term": name,
            "estimate": value,
            "std_error": error,
            "lower": value - z * error,
            "upper": value + z * error,
        }
        return pd.DataFrame(columns)


def refuse_respondent(respondent: str | None) -> None:
    """Refuse `respondent=` where there are no random effects."""
    if respondent is not None:
        raise ClmError(f"respondent= needs a clmm fit, with a term such as (1 | {respondent}).")
