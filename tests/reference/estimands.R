# Standardised estimands from marginaleffects and emmeans; exceedance and quantiles from rms.
# Run from the repository root. Writes estimands.json.
suppressMessages({
  library(ordinal)
  library(marginaleffects)
  library(jsonlite)
})

set.seed(20)
n <- 240
d <- data.frame(
  arm = factor(sample(c("a", "b", "c"), n, TRUE)), sex = factor(sample(c("f", "m"), n, TRUE)),
  x = round(rnorm(n), 2)
)
latent <- with(d, 0.6 * (arm == "b") + (arm == "c") * (1 + 0.5 * (sex == "m")) + x * (0.5 + 0.4 * (sex == "m")))
d$y <- findInterval(latent + rlogis(n), c(-1, 0.2, 1.2, 2.4))
d$t <- round(exp(0.3 * (latent + rlogis(n))), 2)
ordered <- transform(d, y = factor(y))
fit <- clm(y ~ arm * sex + x * sex, data = ordered, control = clm.control(gradTol = 1e-10))

# Each case is a call of marginal_effects, with the values in the order of its table.
case <- function(id, variable, kwargs, found, keys = character(), log = FALSE) {
  found <- as.data.frame(found)
  if (length(keys)) found <- found[do.call(order, found[keys]), ]
  estimate <- if (log) exp(found$estimate) else found$estimate
  error <- found$std.error * if (log) estimate else 1
  list(id = id, variable = variable, kwargs = kwargs, estimate = I(estimate), std_error = I(error))
}

# A function of the (arm, level) matrix of standardised probabilities.
of_shares <- function(statistic, data = ordered) {
  avg_predictions(fit, variables = "arm", newdata = data, hypothesis = function(x) {
    values <- statistic(tapply(x$estimate, as.data.frame(x)[c("arm", "group")], sum))
    data.frame(hypothesis = seq_along(values), estimate = unname(values))
  })
}
against_first <- function(values) values[-1] - values[1]
from_three <- function(p) rowSums(p[, 4:5])
superiority <- function(p) {
  apply(combn(3, 2), 2, function(pair) {
    both <- outer(p[pair[2], ], p[pair[1], ])
    sum(both[lower.tri(both)]) + sum(diag(both)) / 2
  })
}
compared <- function(comparison, ...) {
  avg_comparisons(fit, variables = "arm", newdata = ordered, comparison = comparison, ...)
}
exceedance <- function(comparison) list(which = "exceedance", level = 3, comparison = comparison)
by_sex <- list(which = "prob", by = "sex")
keys <- c("contrast", "group")

effects <- list(
  case("differences by group", "arm", by_sex, compared("differenceavg", by = "sex"), c("sex", keys)),
  case("ratios", "arm", list(which = "prob", comparison = "ratio"), compared("lnratioavg"), keys, TRUE),
  case(
    "odds ratios by group", "arm", c(by_sex, comparison = "odds_ratio"),
    compared("lnoravg", by = "sex"), c("sex", keys), TRUE
  ),
  case("risk difference", "arm", exceedance("difference"), of_shares(\(p) against_first(from_three(p)))),
  case("risk ratio", "arm", exceedance("ratio"), of_shares(\(p) against_first(log(from_three(p)))), log = TRUE),
  case(
    "population odds ratio", "arm", exceedance("odds_ratio"),
    of_shares(\(p) against_first(qlogis(from_three(p)))), log = TRUE
  ),
  case(
    "mean at a value", "arm", list(which = "mean", at = list(x = 1)),
    of_shares(\(p) against_first(p %*% 0:4), transform(ordered, x = 1))
  ),
  case("superiority", "arm", list(which = "superiority"), of_shares(superiority)),
  case(
    "win odds", "arm", list(which = "superiority", comparison = "odds_ratio"),
    of_shares(\(p) qlogis(superiority(p))), log = TRUE
  ),
  case(
    "slopes by group", "x", by_sex,
    avg_slopes(fit, variables = "x", by = "sex", newdata = ordered, eps = 1e-3), c("sex", "group")
  )
)
trends <- summary(emmeans::emtrends(fit, ~sex, var = "x", mode = "latent"))
effects <- c(effects, list(case(
  "latent slopes", "x", list(which = "latent", by = "sex"),
  data.frame(estimate = trends$x.trend, std.error = trends$SE)
)))

on_grid <- summary(emmeans::emmeans(fit, ~ arm | cut, mode = "exc.prob"))
means <- list(
  case(
    "predictive margins", "arm", list(which = "prob", weights = "observed"),
    avg_predictions(fit, variables = "arm", newdata = ordered), c("group", "arm")
  ),
  case(
    "exceedance on the grid", "arm", list(which = "exceedance"),
    data.frame(estimate = on_grid$exc.prob, std.error = on_grid$SE)
  )
)

continuous <- rms::orm(t ~ arm + x, data = d, eps = 1e-10)
new <- data.frame(arm = c("a", "b", "c"), x = c(-1, 0, 0.5))
lp <- predict(continuous, new)
places <- c(30, 70, 110)
values <- sort(unique(d$t))[places]
above <- rms::ExProb(continuous)(lp, y = values)
# ExProb's own conf.int= fails in rms 8.1.1, so the limits come from the linear predictor.
limit <- function(z) sapply(places - 1, function(k) {
  with(predict(continuous, new, kint = k, se.fit = TRUE), unname(plogis(linear.predictors + z * se.fit)))
})
quantiles <- sapply(c(0.25, 0.5, 0.9), Hmisc::Quantile(continuous), lp = lp, method = "discrete")

packages <- c("ordinal", "marginaleffects", "emmeans", "rms")
write_json(
  list(
    versions = sapply(packages, \(name) as.character(packageVersion(name)), simplify = FALSE),
    data = as.list(d), effects = effects, means = means,
    rms = list(
      new = as.list(new), values = values, estimate = unname(above$prob),
      lower = limit(qnorm(0.025)), upper = limit(qnorm(0.975)), quantiles = unname(quantiles)
    )
  ),
  "tests/reference/estimands.json", auto_unbox = TRUE, digits = 10
)
