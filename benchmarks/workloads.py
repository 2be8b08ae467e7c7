"""What is timed: each workload's data, model, peers and target ratios."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from numpy.random import Generator

from benchmarks import data

CLM = "ordinal::clm"
CLMM = "ordinal::clmm"
ORM = "rms::orm"
SVYOLR = "survey::svyolr"
STAND_IN = "glmmTMB binomial (stand-in)"
GLMM = "glmm binomial (stand-in)"
GPBOOST = "GPBoost binomial (stand-in)"
STATSMODELS = "statsmodels OrderedModel"


@dataclass(frozen=True)
class Peer:
    """A peer on one workload: another package, or clmpy on the workload of this name."""

    name: str
    target: float | None = None  # the least ratio of its time to ours; see `is_workload`
    slow: bool = False  # runs only with --slow-peers
    excuse: str = ""  # why it is never run
    max_bytes: float = float("inf")  # clmpy's peak memory, if that is part of the target

    @property
    def is_workload(self) -> bool:
        """Whether the peer is a workload. The target is then the most of our time over its."""
        return self.name in FITS


@dataclass(frozen=True)
class Task:
    """Work that starts from an existing `fit`, in clmpy and in R."""

    python: Callable[[Any], object]
    r: str


@dataclass(frozen=True)
class Recorded:
    """A log-likelihood on file, for when `clmm` is too slow to run."""

    loglik: float
    seed: int | None = 1  # None for real data, which no seed changes
    source: str = "clmm"


@dataclass(frozen=True)
class Workload:
    """A model to fit; with a `task`, the task is timed and the fit is not."""

    function: str
    make_data: Callable[[Generator], pd.DataFrame]
    formula: str
    peers: tuple[Peer, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    survey: Mapping[str, str] | None = None  # the arguments of `Survey`
    recorded: Recorded | None = None
    task: Task | None = None
    in_memory: bool = False  # too large for a file or a copy, so the worker makes the data

    @property
    def arguments(self) -> Mapping[str, Any]:
        """Clmpy's options. A mixed fit uses Laplace unless they say otherwise, as the peers do."""
        return {"nAGQ": 1, **self.options} if self.function == "clmm" else self.options


def xs(p: int) -> str:
    return "y ~ " + " + ".join(f"x{j}" for j in range(p))


def large_fixed_peers(target: float) -> tuple[Peer, ...]:
    return Peer(CLM), Peer(ORM, target), Peer(STATSMODELS, 2, slow=True)


def large_mixed_peers(target: float, *others: Peer) -> tuple[Peer, ...]:
    return *others, Peer(STAND_IN, target), Peer(CLMM, slow=True)


def follow_up(model: Workload, task: Task, target: float = 10) -> Workload:
    """Time `task` from a fit of `model`, against the same task in R's ordinal."""
    return replace(model, task=task, peers=(Peer(f"ordinal::{model.function}", target),))


REVIEWS = xs(3) + " + (1 | user) + (1 | item)"
EXACT = "exact Laplace"

FITS = {
    "clm_wine": Workload(
        "clm",
        lambda _: data.real("wine.csv", "rating"),
        "y ~ temp + contact",
        (Peer(CLM, 2), Peer(ORM), Peer(STATSMODELS)),
    ),
    "clm_10k": Workload(
        "clm",
        lambda rng: data.dense(rng, 10_000),
        xs(10),
        (Peer(CLM, 15), Peer(ORM), Peer(STATSMODELS, 2)),
    ),
    "clm_1m": Workload(
        "clm", lambda rng: data.dense(rng, 1_000_000), xs(10), large_fixed_peers(60)
    ),
    "clm_1m_probit": Workload(
        "clm",
        lambda rng: data.dense(rng, 1_000_000),
        xs(10),
        large_fixed_peers(60),
        options={"link": "probit"},
    ),
    "clm_wide": Workload(
        "clm", lambda rng: data.dense(rng, 100_000, p=100), xs(100), large_fixed_peers(18)
    ),
    "clm_survey": Workload(
        "clm",
        lambda rng: data.survey(rng, 1_000_000),
        "y ~ f0 + f1 + f2 + f3",
        large_fixed_peers(100),
    ),
    "clm_200k": Workload("clm", lambda rng: data.sampled(rng, 200_000), xs(10)),
    "clm_200k_design": Workload(
        "clm",
        lambda rng: data.sampled(rng, 200_000),
        xs(10),
        (Peer(SVYOLR, 20), Peer("clm_200k", 2)),
        survey={"weights": "weight", "cluster": "unit", "strata": "stratum"},
    ),
    "clm_scale_nominal": Workload(
        "clm",
        lambda rng: data.unequal_spread(rng, 200_000),
        xs(6),
        (Peer(CLM, 40), Peer(ORM, excuse="unable: no scale or nominal effects")),
        options={"scale": "~ x0", "nominal": "~ f0"},
    ),
    "clm_levels": Workload(
        "clm",
        lambda rng: data.dense(rng, 20_000, p=5, k=20_000),
        xs(5),
        (Peer(CLM, excuse="not tried: its Hessian would be dense, 20,000 square"), Peer(ORM, 16)),
    ),
    "clmm_wine": Workload(
        "clmm",
        lambda _: data.real("wine.csv", "rating", ["judge"]),
        "y ~ temp + contact + (1 | judge)",
        (Peer(STAND_IN), Peer(CLMM, 5)),
        recorded=Recorded(-81.5654, seed=None),
    ),
    "clmm_soup": Workload(
        "clmm",
        lambda _: data.real("soup.csv", "SURENESS", ["RESP"]),
        "y ~ PROD + (1 + PROD | RESP)",
        large_mixed_peers(25),
        options={"link": "probit"},
        recorded=Recorded(-2663.3780, seed=None),
    ),
    "clmm_50k": Workload(
        "clmm",
        lambda rng: data.grouped(rng, 50_000, 2_500),
        xs(5) + " + (1 | g)",
        large_mixed_peers(60, Peer(GLMM, 4)),
        recorded=Recorded(-74334.0711),
    ),
    "clmm_50k_agq": Workload(
        "clmm",
        lambda rng: data.grouped(rng, 50_000, 2_500),
        xs(5) + " + (1 | g)",
        large_mixed_peers(20),
        options={"nAGQ": 10},
        recorded=Recorded(-74323.8812, source="lower bound by brute-force integration"),
    ),
    "clmm_slopes": Workload(
        "clmm",
        lambda rng: data.grouped(rng, 20_000, 1_000, slope=True),
        xs(5) + " + (1 + x0 | g)",
        large_mixed_peers(60, Peer(GLMM, 5)),
        recorded=Recorded(-29511.7821),
    ),
    "clmm_nested": Workload(
        "clmm",
        lambda rng: data.nested(rng, 30_000, 200, 10),
        xs(5) + " + (1 | school/room)",
        large_mixed_peers(60),
        recorded=Recorded(-44251.9619),
    ),
    "clmm_crossed": Workload(
        "clmm",
        lambda rng: data.subjects_by_items(rng, 100, 60),
        xs(3) + " + (1 + x0 | subject) + (1 + x0 | item)",
        large_mixed_peers(30, Peer(GLMM, 20)),
        recorded=Recorded(-10348.3712),
    ),
    "clmm_insteval": Workload(
        "clmm",
        lambda _: data.real("insteval.csv.gz", "y", ["s", "d", "dept"]),
        "y ~ service + (1 | s) + (1 | d) + (1 | dept)",
        large_mixed_peers(25, Peer(GPBOOST, 8)),
        recorded=Recorded(-110474.0495, seed=None),
    ),
    "clmm_annotations": Workload(
        "clmm",
        lambda rng: data.annotations(rng, 20_000, 200),
        xs(2) + " + (1 | item) + (1 | rater)",
        (Peer(GLMM, 3),),
        recorded=Recorded(-85921.4771, source=EXACT),
    ),
    "clmm_reviews_1m": Workload(
        "clmm",
        lambda rng: data.reviews(rng, 1_000_000, 6_000, 3_700),
        REVIEWS,
        (Peer(GPBOOST, 15),),
        recorded=Recorded(-1380155.66, source=EXACT),
    ),
    "clmm_reviews_sparse": Workload(
        "clmm",
        lambda rng: data.reviews(rng, 1_000_000, 50_000, 50_000, skew=0),
        REVIEWS,
        (Peer(GPBOOST, 15),),
    ),
    "clmm_reviews_25m": Workload(
        "clmm",
        lambda rng: data.reviews(rng, 25_000_000, 160_000, 60_000),
        REVIEWS,
        (Peer("clmm_reviews_1m", 35, max_bytes=8e9),),
        options={"small_sample": False},  # so that the peak memory is the fit's, not the limits'
        in_memory=True,
    ),
    "clmm_maximal": Workload(
        "clmm",
        lambda rng: data.factorial(rng, 64, 48),
        "y ~ x0 * x1 * x2 + (x0 * x1 * x2 | subject) + (x0 * x1 * x2 | item)",
        (Peer("clmm_crossed", 40),),
        recorded=Recorded(-5639.4422, source=EXACT),
    ),
    "clmm_wide_agq": Workload(
        "clmm",
        lambda rng: data.grouped(rng, 50_000, 2_500, p=100),
        xs(100) + " + (1 | g)",
        (Peer("clmm_50k_agq", 4),),
        options={"nAGQ": 10},
        recorded=Recorded(-74474.895, source="quadrature"),
    ),
    "clmm_levels": Workload(
        "clmm",
        lambda rng: data.grouped(rng, 20_000, 1_000, k=20_000),
        xs(5) + " + (1 | g)",
        (Peer("clmm_slopes", 30),),
    ),
}

SOUP = Workload(
    "clm", lambda _: data.real("soup.csv", "SURENESS", ["DAY"]), "y ~ PROD + DAY + SOUPTYPE"
)

# R profiles the slopes only; clmpy profiles the thresholds too.
PROFILE = Task(lambda fit: fit.conf_int(method="profile"), "confint(fit)")
NOMINAL_TEST = Task(lambda fit: fit.nominal_test(), "nominal_test(fit)")
DROP1 = Task(lambda fit: fit.drop1(), 'drop1(fit, test = "Chisq")')

# Each level's standardised risk ratios between three arms, with standard errors.
RISK_RATIOS = Workload(
    "clm",
    lambda rng: data.unequal_spread(rng, 100_000),
    xs(6) + " + f0",
    (Peer("marginaleffects", 20),),
    task=Task(
        lambda fit: fit.marginal_effects("f0", which="prob", comparison="ratio"),
        """marginaleffects::avg_comparisons(
          fit, variables = "f0", newdata = frame, comparison = "lnratioavg"
        )""",
    ),
)


def bootstrap_task(function: str) -> Task:
    """1,000 parametric refits. R loops over draws and refits, with no Hessian if it can."""
    mixed = function == "clmm"
    shift = "rnorm(nlevels(frame$judge), 0, fit$ST[[1]][1])[frame$judge]" if mixed else "0"
    return Task(
        lambda fit: fit.bootstrap(1000, seed=1),
        f"""{{
          eta <- drop(model.matrix(~ temp + contact, frame)[, -1] %*% fit$beta)
          for (i in 1:1000) {{
            latent <- eta + {shift} + rlogis(nrow(frame))
            drawn <- transform(frame, y = factor(findInterval(latent, fit$alpha), ordered = TRUE))
            try(suppressWarnings(coef(update(fit, data = drawn{", Hess = FALSE" * mixed}))))
          }}
        }}""",
    )


WORKLOADS = FITS | {
    "bootstrap_wine": follow_up(FITS["clm_wine"], bootstrap_task("clm"), 20),
    "bootstrap_clmm_wine": follow_up(FITS["clmm_wine"], bootstrap_task("clmm"), 15),
    "profile_soup": follow_up(SOUP, PROFILE),
    "profile_10k": follow_up(FITS["clm_10k"], PROFILE),
    "nominal_test_soup": follow_up(SOUP, NOMINAL_TEST),
    "nominal_test_10k": follow_up(FITS["clm_10k"], NOMINAL_TEST),
    "drop1_clmm_soup": follow_up(FITS["clmm_soup"], DROP1),
    "risk_ratios_100k": RISK_RATIOS,
}
