# CR2 standard errors and Bell and McCaffrey's df from clubSandwich, for logistic regressions.
# Run from the repository root. Writes clusters.json.
suppressMessages({
  library(clubSandwich)
  library(jsonlite)
})

simulate <- function(sizes, treated) {
  g <- rep(seq_along(sizes), sizes)
  d <- data.frame(g = g, t = as.integer(g <= treated), x = round(rnorm(length(g)), 2))
  latent <- 0.4 * d$t + 0.7 * d$x + rnorm(length(sizes), 0, 0.5)[g] + rlogis(length(g))
  transform(d, y = as.integer(latent > 0.2))
}

tests <- function(fit, d) {
  table <- coef_test(fit, vcov = "CR2", cluster = d$g, test = "Satterthwaite")
  joint <- Wald_test(fit, constrain_zero(2:3), vcov = "CR2", cluster = d$g, test = "HTZ")
  list(
    std_error = table$SE, df = table$df_Satt, p_value = table$p_Satt,
    joint_df = joint$df_denom, joint_p_value = joint$p_val
  )
}

# CR2 needs a square root of each cluster's covariance, and which one it takes depends on how the
# rows are scaled. `glm` has them on the scale of the response. `pearson` is the same fit's last
# least-squares step, with each row divided by its sd.
case <- function(id, d) {
  fit <- glm(y ~ t + x, binomial, d, control = list(epsilon = 1e-14))
  sd <- sqrt(fitted(fit) * (1 - fitted(fit)))
  X <- sd * model.matrix(fit)
  z <- drop(X %*% coef(fit)) + residuals(fit, "pearson")
  list(
    id = id, data = as.list(d), estimate = unname(coef(fit)),
    glm = tests(fit, d), pearson = tests(lm(z ~ 0 + X), d)
  )
}

set.seed(17)
cases <- list(
  case("10 clusters", simulate(rep(20, 10), 5)),
  case("12 unequal clusters", simulate(rep(c(4, 10, 45), 4), 5)),
  case("3 treated of 40", simulate(rep(12, 40), 3)),
  case("1 treated of 15", simulate(rep(16, 15), 1)),
  case("150 treated of 300", simulate(sample(2:6, 300, TRUE), 150)),
  case("6 treated of 300", simulate(sample(2:6, 300, TRUE), 6))
)

json <- function(x) toJSON(x, auto_unbox = TRUE, digits = I(10))
packages <- c(R = "base", clubSandwich = "clubSandwich")
versions <- lapply(packages, function(p) format(packageVersion(p)))
lines <- paste(sapply(cases, json), collapse = ",\n")
writeLines(
  paste0('{"versions": ', json(versions), ',\n"cases": [\n', lines, "\n]}"),
  "tests/reference/clusters.json"
)
