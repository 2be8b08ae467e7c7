"""Groups' latent means and sigmas, with their differences and effect sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from clmpy.inference.anchoring.anchors import Anchoring
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.unlocked import cached_property


@dataclass(frozen=True)
class Groups:
    """Groups to compare with one another, and perhaps with a value."""

    anchoring: Anchoring
    labels: list[str]
    rows: Rows  # one for each group
    members: Callable[[], Indices]  # finds the group of each of the sample's rows
    averaged: list[str]  # the other predictors
    versus: float | None

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        """The earlier and the later group of each pair."""
        earlier, later = np.triu_indices(len(self.labels), 1)
        return earlier, later

    @cached_property
    def index(self) -> pd.MultiIndex:
        """Name the results of `compare`."""
        own = self.labels
        pairs = [f"{own[a]} - {own[b]}" for a, b in zip(*self.pairs, strict=True)]
        against = [] if self.versus is None else [f"{name} vs {self.versus:g}" for name in own]
        labels = {
            "mean": own,
            "sigma": own,
            "mean_difference": pairs + against,
            "sigma_difference": pairs * self.unequal,
            "effect_size": pairs + against,
        }
        keys = [(quantity, name) for quantity, names in labels.items() for name in names]
        return pd.MultiIndex.from_tuples(keys, names=["quantity", "group"])

    @cached_property
    def unequal(self) -> bool:
        """Whether the groups' sigmas can differ."""
        offset = self.rows.scale_offset
        lines = self.rows.scale if offset is None else np.vstack([self.rows.scale, offset])
        return any(not np.allclose(line, line[0], rtol=1e-12) for line in lines)

    @cached_property
    def void(self) -> Mask:
        """The results that involve a group which is not estimable, such as an empty cell."""
        estimable = self.anchoring.analysis.fit.estimable(self.rows)
        ones = np.where(estimable, 1.0, np.nan)
        return np.isnan(self.compare(ones, ones))

    def __call__(self, anchored: Floats) -> Floats:
        """Map anchored parameters, or a stack of them, real or complex."""
        mean, sigma = mean_and_sigma(self.anchoring, self.rows, anchored)
        return self.compare(mean, sigma, self._link_sd or 1.0)

    @property
    def _link_sd(self) -> float | None:
        """The sd of the link's distribution, if it is known and finite."""
        family = self.anchoring.analysis.fit.model.family
        if family.shaped or not np.isfinite(family.link.variance):
            return None
        return family.link.variance**0.5

    def compare(self, mean: Floats, sigma: Floats, sd_per_sigma: float = 1.0) -> Floats:
        """Follow the groups' means and sigmas, on the last axis, by all their comparisons."""
        a, b = self.pairs
        difference = mean[..., a] - mean[..., b]
        unit = np.sqrt((sigma[..., a] ** 2 + sigma[..., b] ** 2) / 2)
        if self.versus is not None:
            difference = np.concatenate([difference, mean - self.versus], axis=-1)
            unit = np.concatenate([unit, sigma], axis=-1)
        widening = [sigma[..., a] - sigma[..., b]] if self.unequal else []
        effect_size = difference / (unit * sd_per_sigma)
        return np.concatenate([mean, sigma, difference, *widening, effect_size], axis=-1)

    def notes(self) -> list[str]:
        """Say what the rows mean."""
        unit = "sigmas" if self._link_sd in (None, 1) else "latent sds"
        notes = [f"Effect sizes are differences over the root mean square of the {unit} involved."]
        if self.averaged:
            notes.append(
                f"Averaged over {', '.join(self.averaged)}: levels count equally, and "
                "covariates are at their means."
            )
        return notes


def mean_and_sigma(anchoring: Anchoring, rows: Rows, anchored: Floats) -> tuple[Floats, Floats]:
    """Give each row's latent mean and sigma on a last axis, with random effects at zero."""
    mean, spread = anchored[..., anchoring.places.mean], anchored[..., anchoring.places.spread]
    location, log_ratio = (
        mean[..., :1] + mean[..., 1:] @ rows.location,
        spread[..., 1:] @ rows.scale,
    )
    if rows.offset is not None:  # it is in the fit's latent units
        location = location + spread[..., :1] * rows.offset
    if rows.scale_offset is not None:
        log_ratio = log_ratio + rows.scale_offset
    return location, spread[..., :1] * np.exp(log_ratio)
