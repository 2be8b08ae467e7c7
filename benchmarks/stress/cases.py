"""Seeded problems that are small and awkward."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

import clmpy

PLAIN_LINKS = ("logit", "probit", "cloglog", "loglog", "cauchit")
SHAPED_LINKS = ("aranda-ordaz", "log-gamma", "t")
STRUCTURES = ("flexible", "equidistant", "symmetric", "symmetric2")
LOCATIONS = ("", "x", "a", "f", "x + a", "x + z", "x + f", "a * f", "x * a", "x + z + a + f")

# A random term is a grouping column and its effects.
RandomTerm = tuple[str, tuple[str, ...]]
RANDOM_STRUCTURES: dict[tuple[RandomTerm, ...], float] = {
    (("g", ("1",)),): 0.45,
    (("g", ("1", "z")),): 0.13,
    (("g", ("1", "x")),): 0.05,
    (("g", ("z",)),): 0.05,
    (("g", ("1",)), ("g", ("z",))): 0.08,
    (("g", ("1",)), ("h", ("1",))): 0.11,
    (("g", ("1",)), ("gh", ("1",))): 0.10,
    (("g", ("1", "z")), ("h", ("1",))): 0.03,
}


@dataclass(frozen=True)
class Case:
    """A data set and a model for it."""

    frame: pd.DataFrame
    n_levels: int
    location: tuple[str, ...]
    offset: bool
    random: tuple[RandomTerm, ...]
    scale: str | None
    nominal: str | None
    link: str
    threshold: str
    guessing: bool | float
    nodes: int

    @property
    def fixed_formula(self) -> str:
        return "y ~ " + (" + ".join([*self.location, *["offset(o)"] * self.offset]) or "1")

    @property
    def formula(self) -> str:
        terms = (
            f" + ({'' if effects[0] == '1' else '0 + '}{' + '.join(effects)} | {group})"
            for group, effects in self.random
        )
        return self.fixed_formula + "".join(terms)

    def fit(self):
        """Fit with clmpy, and give the warnings too."""
        options = {
            name: getattr(self, name)
            for name in ("scale", "nominal", "link", "threshold", "guessing")
        }
        options |= {
            "weights": "w",
            "weight_type": "frequency",
            "levels": range(1, self.n_levels + 1),
        }
        options |= {"control": clmpy.Control(progress=False)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if self.random:
                fit = clmpy.clmm(self.formula, self.frame, nAGQ=self.nodes, **options)
            else:
                fit = clmpy.clm(self.formula, self.frame, **options)
        return fit, [entry.message for entry in caught]

    def __str__(self) -> str:
        extras = {"scale": self.scale, "nominal": self.nominal, "guessing": self.guessing}
        extras["nAGQ"] = self.nodes != 1 and self.nodes
        shown = "".join(f", {name}={value}" for name, value in extras.items() if value)
        size = f"{len(self.frame)} rows, {self.n_levels} levels"
        return f"{self.formula}, {self.link}, {self.threshold}{shown}; {size}"


def make_case(seed: int, index: int) -> Case:
    """Draw one problem. It depends on the seed and its index alone."""
    rng = np.random.default_rng([seed, index])

    def pick(options, p=None):
        return options[rng.choice(len(options), p=p)]

    def chance(p):
        return bool(rng.random() < p)

    random = pick([*RANDOM_STRUCTURES], [*RANDOM_STRUCTURES.values()]) if chance(0.4) else ()
    n_levels = pick((2, 3, 3, 4, 4, 5, 5, 7, 10))
    frame = _draw_rows(rng, pick((18, 30, 60, 120) if random else (6, 12, 20, 40, 80, 200)))
    frame["y"] = _draw_answers(rng, frame, n_levels, bool(random))
    if chance(0.25):
        frame["x"] = frame["x"] * pick((1e-9, 1e-3, 1, 1e3, 1e6))
        frame["x"] += frame["x"].std() * pick((0, 0, 5, 200, 50_000))
    if chance(0.25):
        counts = rng.integers(0, 5, len(frame))
        frame["w"] = pick((counts, counts * 100, rng.exponential(size=len(frame))))
    scales = ("a", "a", "z", "x", "f", "a + z", "a + offset(o)")
    lone_intercept = random == (("g", ("1",)),)
    return Case(
        frame,
        n_levels,
        location=tuple(filter(None, pick(LOCATIONS).split(" + "))),
        offset=chance(0.12),
        random=random,
        scale=pick(scales) if chance(0.2) else None,
        nominal=pick(("a", "a", "z", "x", "f")) if chance(0.17) else None,
        link=pick(SHAPED_LINKS if chance(0.15) else PLAIN_LINKS),
        threshold=pick(STRUCTURES) if n_levels > 2 and chance(0.45) else "flexible",
        guessing=pick((True, True, 0.1)) if chance(0.1) else False,
        nodes=pick((1, 1, 1, 5, 11, -15)) if lone_intercept else 1,
    )


def _draw_rows(rng: np.random.Generator, n: int) -> pd.DataFrame:
    def labels(prefix, count):
        codes = rng.choice(count, n, p=rng.dirichlet(np.full(count, 3.0)))
        codes[:count] = np.arange(count)[:n]
        return [f"{prefix}{code}" for code in rng.permutation(codes)]

    frame = pd.DataFrame({name: rng.normal(size=n).round(3) for name in ("x", "z", "o")})
    frame = frame.assign(a=labels("a", 2), f=labels("f", 3), w=1.0)
    frame = frame.assign(g=labels("g", rng.integers(3, 10)), h=labels("h", rng.integers(3, 6)))
    return frame.assign(gh=frame["g"] + frame["h"])


def _draw_answers(
    rng: np.random.Generator, frame: pd.DataFrame, n_levels: int, grouped: bool
) -> np.ndarray:
    def effect(column, sd):
        codes, labels = pd.factorize(frame[column])
        return rng.normal(0, sd, len(labels))[codes]

    strength = rng.choice([0.3, 1, 1, 2, 6])  # the last tends to separate the answers
    latent = frame[["x", "z"]].to_numpy() @ rng.normal(0, strength / 2, 2)
    latent += effect("a", strength) + effect("f", strength / 2)
    if grouped:
        latent += effect("g", rng.choice([0, 0.5, 1, 3])) + effect("h", rng.choice([0, 1]))
        latent += effect("g", rng.choice([0, 1])) * frame["z"].to_numpy()
    noise = rng.standard_t(rng.choice([2, 8, 100]), len(frame))
    latent += noise * np.exp(effect("a", rng.choice([0, 0, 0.7])))
    shares = rng.dirichlet(np.full(n_levels, rng.choice([0.7, 4, 4])))  # some levels go unused
    return 1 + np.searchsorted(np.quantile(latent, shares.cumsum()[:-1]), latent)
