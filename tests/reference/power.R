# Whitehead's sample sizes and powers, from Hmisc. Run from the repository root. Writes power.json.
suppressMessages({
  library(Hmisc)
  library(jsonlite)
})

case <- function(counts, odds_ratio, alpha, allocation, power, n) {
  p <- counts / sum(counts)
  list(
    probabilities = p, odds_ratio = odds_ratio, alpha = alpha, allocation = allocation,
    power = power, n_for_power = posamsize(p, odds_ratio, allocation, alpha, power)$n, n = n,
    power_for_n = popower(p, odds_ratio, n1 = n * allocation, n2 = n * (1 - allocation), alpha = alpha)$power
  )
}

cases <- list(
  case(c(18, 12, 17, 5, 23, 32), 2, 0.05, 0.5, 0.9, 200),
  case(c(1, 2, 4, 2, 1), 0.6, 0.01, 1 / 3, 0.8, 450),
  case(c(9, 1), 1.5, 0.1, 0.75, 0.95, 40),
  case(rep(1, 50), 1.2, 0.05, 0.5, 0.5, 3000)
)
result <- list(versions = list(Hmisc = format(packageVersion("Hmisc"))), cases = cases)
write_json(result, "tests/reference/power.json", digits = 14, auto_unbox = TRUE)
