"""What must hold of every fit, judged by the independent likelihoods in tests/oracles.py."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
from scipy.optimize import linprog, minimize

from benchmarks.stress.cases import Case
from clmpy import ClmError, ClmWarning, ConvergenceWarning
from clmpy.fitting.constraints import Constraints
from tests import oracles

SLACK, SUPREMUM_SLACK = 1e-4, 1e-3  # in the log-likelihood, for each 100 answers
ROWS_PER_PARAMETER = 5  # with fewer, a fit may stop at a lower local maximum than a nested model

Fault = tuple[str, str]  # its kind, and the details


def outcome(fit) -> str:
    """Say how a fit ended."""
    inner = fit._analysis.fit
    if fit.converged:
        return "converged"
    if not inner.at_supremum:
        return "gave up, with a warning"
    return "separated, with a warning" if inner.diverged else "unidentified, with a warning"


def faults(case: Case, fit, caught: list[Warning], reply: dict | None) -> Iterator[Fault]:
    """Yield all that is wrong with a fit."""
    yield from _presentation_faults(case, fit, caught)
    inner, oracle = fit._analysis.fit, Oracle(case, fit)
    ceiling = fit.llf + (SLACK if fit.converged else SUPREMUM_SLACK) * max(1, fit.nobs / 100)
    # Where R fails too, its heights mean little: under heavy tails it sits on Laplace's spikes.
    ample = np.count_nonzero(case.frame["w"]) >= ROWS_PER_PARAMETER * fit.n_params
    trusted = inner.at_supremum and ample and not (case.random and case.link == "cauchit")
    compared = reply and "params" in reply and (trusted or reply["converged"])
    if reply and compared and (theirs := oracle.at_reply(reply)) > ceiling:
        yield "below R", f"by {theirs - fit.llf:.3g}"
    if not inner.at_supremum:
        return
    if fit.converged and abs(error := oracle.at_estimate() - fit.llf) > ceiling - fit.llf:
        yield "wrong likelihood", f"by {error:.3g}"
    if (best := _polished(inner)) > ceiling:
        kind = "false convergence" if fit.converged else "short of the supremum"
        yield kind, f"by {best - fit.llf:.3g}"
    if fit.converged and _separable(inner):
        yield "false convergence", "a linear programme separates the answers"
    spread = np.abs(inner.covariance.root).max(initial=0) / max(1, np.abs(inner.x).max())
    if fit.converged and spread * fit.nobs**0.5 > 3e3:
        yield "false convergence", "the likelihood is all but flat in some direction"
    for change in _simplifications(case) if ample else ():
        try:
            simpler = replace(case, **change).fit()[0]
        except ClmError:
            continue
        if simpler.llf > ceiling and simpler._analysis.fit.at_supremum:
            yield "beaten by a nested model", f"{change}, by {simpler.llf - fit.llf:.3g}"


def _presentation_faults(case: Case, fit, caught: list[Warning]) -> Iterator[Fault]:
    for warning in caught:
        if not isinstance(warning, ClmWarning):
            yield "stray warning", repr(warning)
    if fit.converged == any(isinstance(warning, ConvergenceWarning) for warning in caught):
        yield "stray warning", f"converged is {fit.converged}, with {caught}"
    str(fit.summary()), str(fit.convergence())
    table = fit.tidy()
    missing = ~np.isfinite(table[["estimate", "std_error"]]).all(axis=1)
    if (silent := missing & (table["note"].fillna("") == "")).any() or not np.isfinite(fit.llf):
        yield "unexplained NaN", ", ".join(table.index[silent])
    probabilities = fit.predict().loc[case.frame["w"] > 0].to_numpy()
    if not (probabilities.min() >= 0 and np.allclose(probabilities.sum(axis=1), 1)):
        yield "improper probabilities", f"as low as {probabilities.min():.3g}"


class Oracle:
    """A case's likelihood, in the caller's units."""

    def __init__(self, case: Case, fit) -> None:
        kept = (case.frame["w"] > 0).to_numpy()
        self.case, self.fit, self.frame = case, fit, case.frame[kept]
        y, n_levels = self.frame["y"].to_numpy() - 1, case.n_levels
        if case.threshold == "flexible":
            used, y = np.unique(y, return_inverse=True)
            n_levels = used.size
        self.model = oracles.Model(
            y,
            n_levels,
            **{part: m.loc[self.frame.index] for part, m in fit.model_matrices().items()},
            weights=self.frame["w"],
            offset=self.frame["o"] * case.offset,
            scale_offset=self.frame["o"] * ("offset" in (case.scale or "")),
            link=case.link,
            threshold=case.threshold,
            guessing=case.guessing,
        )

    def at_estimate(self) -> float:
        """Return the value at clmpy's estimate; NaN where the oracle has no such model."""
        if self.case.guessing and self.model.n_levels < self.case.n_levels:
            return np.nan
        covariances = []
        for group, effects in self.case.random:
            names = ["Intercept" if effect == "1" else effect for effect in effects]
            covariances.append(self.fit.cov_re[group].loc[names, names].to_numpy())
        return self._at(self.fit.params.to_numpy(), covariances)

    def at_reply(self, reply: dict) -> float:
        """Return the value at R's estimate, which R's own faults of evaluation do not touch."""
        params = np.array(reply["params"], dtype=float)
        if params.size != self.fit.params.size:  # R lost a factor level with its zero weights
            return np.nan
        sizes = [len(effects) ** 2 for _, effects in self.case.random]
        values = [  # R may mislabel its variances, so try each order
            self._at(params, [np.reshape(b, (int(len(b) ** 0.5), -1)) for b in blocks])
            for blocks in permutations(reply.get("covariances", []))
            if [*map(len, blocks)] == sizes
        ]
        return np.fmax.reduce(values, initial=np.nan)

    @np.errstate(all="ignore")
    def _at(self, params: np.ndarray, covariances: list[np.ndarray]) -> float:
        model, frame = self.model, self.frame.assign(**{"1": 1.0})
        if oracles.probabilities(model, params).min() < -1e-9:
            return np.nan  # the thresholds cross
        if model.link == "log-gamma" and abs(params[-1 - (model.guessing is True)]) > 3:
            inner = self.fit._analysis.fit  # the oracle's incomplete gamma function underflows
            if covariances:
                return np.nan
            return inner.likelihood()(inner.to_internal(np.nan_to_num(params))).value
        if not covariances:
            return oracles.loglik(model, params)
        terms = []
        for (group, effects), covariance in zip(self.case.random, covariances, strict=True):
            # Fold the covariance into the columns, so that their units cost no digits.
            sd = np.sqrt(covariance.diagonal()) + 1e-300
            terms.append((frame[group], frame[list(effects)] * sd, covariance / sd / sd[:, None]))
        try:
            if self.case.nodes == 1:
                return oracles.laplace(model, params, *oracles.random_design(terms)).loglik
            return oracles.gauss_hermite(model, params, frame["g"], sd[0], self.case.nodes)
        except (RuntimeError, np.linalg.LinAlgError):
            return np.nan


def _polished(inner) -> float:
    """Return the most that SciPy's BFGS finds from a point just beside the estimate."""
    objective, best = inner.likelihood(), -np.inf

    def loss(x):
        nonlocal best
        point = objective(x)
        if not point.value > -np.inf or Constraints(inner.scaled).gaps(x).min(initial=0) < 0:
            return 1e10, np.zeros(x.size)
        best = max(best, point.value)
        return -point.value, -point.gradient

    nudge = 1e-3 * np.random.default_rng(0).standard_normal(inner.x.size)
    with np.errstate(all="ignore"):
        minimize(loss, inner.x + nudge, jac=True, method="BFGS", options={"maxiter": 40})
    return best


def _separable(inner) -> bool:
    """Say whether some move of thresholds and slopes helps an answer and harms none."""
    model, rows = inner.model, inner.scaled_rows
    cuts = np.einsum("ai,jm->jiam", rows.nominal, model.thresholds.basis)
    cuts = cuts.reshape(*cuts.shape[:2], -1)
    bounds = np.concatenate([cuts, np.tile(-rows.location.T, (len(cuts), 1, 1))], axis=2)
    cut = np.arange(len(cuts))[:, None]
    widening = np.vstack([bounds[cut == rows.level], -bounds[cut == rows.level - 1]])
    harmless = np.vstack([widening, *np.diff(bounds, axis=0)])
    found = linprog(-widening.sum(axis=0), -harmless, np.zeros(len(harmless)), bounds=(-1, 1))
    return bool(found.status == 0 and found.fun < -1e-4)


def _simplifications(case: Case) -> Iterator[dict]:
    if case.location:
        yield {"location": case.location[:-1]}
    if case.random:
        yield {"random": case.random[:-1]}
    if case.scale and "offset" not in case.scale:
        yield {"scale": None}
    if case.nominal:
        yield {"nominal": None}
    if case.guessing is True:
        yield {"guessing": False}
    if member := {"aranda-ordaz": "logit", "log-gamma": "probit", "t": "probit"}.get(case.link):
        yield {"link": member}
