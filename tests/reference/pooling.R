# Multiple imputations from mice, with its pooled estimates and D1 tests of `ordinal::clm` fits.
# Run from the repository root. Writes pooling.json.
suppressMessages({
  library(mice)
  library(ordinal)
  library(jsonlite)
})

case <- function(n, m) {
  d <- data.frame(x = rnorm(n), g = factor(sample(c("a", "b", "c"), n, TRUE)))
  d$z <- round(0.5 * d$x + rnorm(n), 2)
  d$x <- round(d$x, 2)
  latent <- 0.8 * d$x + 0.6 * (d$g == "b") + 0.2 * d$z + rlogis(n)
  d$y <- cut(latent, c(-Inf, -1, 0.3, 1.4, Inf), 1:4, ordered_result = TRUE)
  for (name in c("x", "g", "y")) d[runif(n) < plogis(-1.6 + 0.5 * d$z), name] <- NA
  sets <- complete(mice(d, m = m, printFlag = FALSE), "all")
  fits <- function(formula) as.mira(lapply(sets, function(one) clm(formula, data = one)))
  full <- fits(y ~ x + g + z)
  dfcom <- n - length(coef(full$analyses[[1]]))
  pooled <- pool(full, dfcom = dfcom)
  table <- summary(pooled, conf.int = TRUE)
  test <- function(formula) {
    found <- D1(full, fits(formula), dfcom = dfcom)$result
    list(F = found[1], df = found[2], den_df = found[3], p_value = found[4])
  }
  list(
    data = unname(lapply(sets, function(one) as.list(transform(one, y = as.integer(y))))),
    term = as.character(table$term), estimate = table$estimate, std_error = table$std.error,
    den_df = table$df, p_value = table$p.value, lower = table[["2.5 %"]], upper = table[["97.5 %"]],
    fmi = pooled$pooled$fmi,
    D1 = list(x = test(y ~ g + z), g = test(y ~ x + z), z = test(y ~ x + g), `x, g` = test(y ~ z))
  )
}

set.seed(1)
versions <- sapply(c("mice", "mitml", "ordinal"), function(p) format(packageVersion(p)))
result <- list(versions = as.list(versions), cases = list(case(60, 6), case(200, 10)))
write_json(result, "tests/reference/pooling.json", digits = 12, auto_unbox = TRUE)
