# Concordance and variance inflation factors from rms, and the former's error from survival, with their data.
# Run from the repository root. Writes indices.json.
suppressMessages({
  library(rms)
  library(jsonlite)
})

set.seed(1)
n <- 150
d <- data.frame(x = round(rnorm(n), 1), w = sample(1:3, n, TRUE))
d$z <- round(d$x + rnorm(n, sd = 0.6))
d$f <- cut(d$x + rnorm(n), c(-Inf, -0.5, 0.5, Inf), c("a", "b", "c"))
d$measure <- round(d$x + 0.5 * (d$f == "b") + rlogis(n), 2)
d$y <- findInterval(d$measure, c(-1.5, 0, 0.7, 2))

case <- function(formula, weighted = FALSE) {
  rows <- if (weighted) d[rep(seq_len(n), d$w), ] else d
  fit <- lrm(as.formula(formula), data = rows, eps = 1e-10)
  pairs <- data.frame(y = rows[[all.vars(as.formula(formula))[1]]], latent = round(fit$linear.predictors, 9))
  list(
    std_error = sqrt(survival::concordance(y ~ latent, pairs)$var),
    formula = formula, weighted = weighted, vif = unname(vif(fit)), concordance = unname(fit$stats["C"])
  )
}

cases <- list(case("y ~ x + z"), case("y ~ x + z", TRUE), case("y ~ z + f"), case("measure ~ x + z"))
result <- list(versions = lapply(c(rms = "rms", survival = "survival"), function(p) format(packageVersion(p))), data = as.list(d), cases = cases)
write_json(result, "tests/reference/indices.json", digits = 12, auto_unbox = TRUE)
