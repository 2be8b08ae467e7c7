# Term tests, marginal means and marginal effects of svyolr fits, for a stratified cluster sample.
# Run from the repository root. Writes after_survey.json.
suppressMessages({
  library(survey)
  library(emmeans)
  library(jsonlite)
})

set.seed(19)
unit <- rep(1:32, each = 10)
d <- data.frame(stratum = (unit - 1) %/% 8, unit = unit, x = round(rnorm(320), 2))
d$size <- c(12, 20, 40, 400)[d$stratum + 1]
d$f <- factor(sample(c("a", "b", "c"), 320, TRUE))
d$g <- factor(sample(c("no", "yes"), 320, TRUE))
latent <- 0.7 * d$x + 0.5 * (d$f == "b") - 0.6 * (d$g == "yes") + rnorm(32, 0, 0.6)[unit]
d$y <- 1 + findInterval(latent + rlogis(320), c(-1.2, 0, 1.3))
d$w <- round(100 * exp(0.3 * d$x + 0.7 * (d$g == "yes") + 0.2 * d$y + rnorm(320, 0, 0.3)), 1)
design <- svydesign(
  ~unit, strata = ~stratum, weights = ~w, fpc = ~size, data = transform(d, y = factor(y))
)

tight <- list(reltol = 1e-15, maxit = 1000)
fit <- svyolr(y ~ x + f + g, design, control = tight)
larger <- svyolr(y ~ x + f * g, design, control = tight)

term_test <- function(fit, term) {
  test <- regTermTest(fit, term)
  list(df = test$df, f = drop(test$Ftest), den_df = test$ddf, p_value = drop(test$p))
}
den_df <- regTermTest(fit, "x")$ddf

# By itself, emmeans takes the covariance that ignores the design, and unweighted covariate means.
grid <- function(mode) {
  at <- list(x = weighted.mean(d$x, d$w))
  ref_grid(fit, mode = mode, at = at, df = den_df, data = d, vcov. = vcov(fit))
}
shares <- as.vector(tapply(d$w, d$g, sum))
figures <- function(table, estimate) {
  list(estimate = table[[estimate]], std_error = table$SE, p_value = table$p.value)
}
means <- emmeans(grid("prob"), ~ f | y, weights = shares)
contrasts <- summary(pairs(emmeans(grid("latent"), ~f)), df = den_df)

# Weighted averages of the rows' probabilities, with errors by the delta method.
average <- function(changed, level) {
  X <- model.matrix(~ x + f + g, changed)[, -1]
  function(b) {
    cuts <- c(-Inf, b[5:7], Inf)
    eta <- drop(X %*% b[1:4])
    weighted.mean(plogis(cuts[level + 1] - eta) - plogis(cuts[level] - eta), d$w)
  }
}
effect <- function(high, low, width) {
  rows <- sapply(1:4, function(level) {
    value <- function(b) (average(high, level)(b) - average(low, level)(b)) / width
    gradient <- numDeriv::grad(value, coef(fit))
    c(value(coef(fit)), sqrt(drop(gradient %*% vcov(fit) %*% gradient)))
  })
  list(estimate = rows[1, ], std_error = rows[2, ])
}
with_g <- function(level) transform(d, g = factor(level, levels(d$g)))

case <- list(
  id = "stratified clusters", data = as.list(d), den_df = den_df,
  terms = sapply(c("x", "f", "g"), term_test, fit = fit, simplify = FALSE),
  added = term_test(larger, "f:g"),
  means = figures(summary(means), "prob"), contrasts = figures(contrasts, "estimate"),
  effects = list(
    g = effect(with_g("yes"), with_g("no"), 1),
    x = effect(transform(d, x = x + 1e-3), transform(d, x = x - 1e-3), 2e-3)
  )
)
json <- function(x) toJSON(x, auto_unbox = TRUE, digits = I(10), null = "null")
packages <- c(R = "base", survey = "survey", emmeans = "emmeans")
versions <- lapply(packages, function(p) format(packageVersion(p)))
writeLines(
  paste0('{"versions": ', json(versions), ',\n"cases": [\n', json(case), "\n]}"),
  "tests/reference/after_survey.json"
)
