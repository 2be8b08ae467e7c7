# Reference values for clmm. Run: Rscript tests/reference/mixed.R

source("tests/reference/common.R")

# Twelve sites of four panels each, partly crossed with ten items, with slopes by site.
simulate_panels <- function() {
  set.seed(20)
  data <- expand.grid(replicate = 1:8, panel = 1:4, site = 1:12)[, c("site", "panel")]
  n <- nrow(data)
  data$item <- sample(10, n, replace = TRUE)
  data$x <- round(rnorm(n), 2)
  data$arm <- sample(c("control", "treated"), n, replace = TRUE)
  treated <- data$arm == "treated"
  intercept <- rnorm(12)
  slope <- 0.4 * intercept + rnorm(12, sd = 0.7)
  response_to_arm <- rnorm(12, sd = 1.2)
  latent <- intercept[data$site] + (0.8 + slope[data$site]) * data$x +
    (0.6 + response_to_arm[data$site]) * treated +
    rnorm(48, sd = 0.9)[4 * (data$site - 1) + data$panel] +
    rnorm(10, sd = 0.7)[data$item] + rlogis(n)
  data$y <- 1 + findInterval(latent, c(-1.8, -0.2, 1, 2.6))
  data
}
write.csv(simulate_panels(), "tests/reference/panels.csv", row.names = FALSE, quote = FALSE)
DATA$panels <- read_data(
  "tests/reference/panels.csv",
  list(site = NULL, panel = NULL, item = NULL, arm = NULL, y = NULL)
)

cases <- list()
add <- function(..., modes = FALSE, r_formula = NULL) {
  cases[[length(cases) + 1]] <<- list(case = new_case(...), modes = modes, r_formula = r_formula)
}

WINE <- "rating ~ temp + contact + (1 | judge)"
RULES <- c(laplace = 1, adaptive = 10, plain = -10)

for (rule in names(RULES)) {
  nodes <- RULES[[rule]]
  for (link in LINKS) {
    for (threshold in THRESHOLDS) {
      # R's search for the modes breaks down on these.
      if (link == "cauchit" && threshold != "flexible") next
      # Here the sd is so large that ten plain nodes miss the integral by up to 1.
      if (rule == "plain" && threshold == "symmetric2") next
      add(paste("wine", link, threshold, rule, sep = "-"), "wine", WINE, link = link,
          threshold = threshold, nAGQ = nodes, modes = threshold == "flexible" && nodes > 0)
    }
  }
  add(paste0("wine-weights-", rule), "wine", WINE, weights = "count", nAGQ = nodes,
      modes = nodes > 0)
  add(paste0("wine-offset-", rule), "wine", "rating ~ temp + contact + offset(shift) + (1 | judge)",
      nAGQ = nodes)
  add(paste0("soup-", rule), "soup", "SURENESS ~ PROD + DAY + (1 | RESP)", link = "probit",
      nAGQ = nodes)
}
add("wine-null", "wine", "rating ~ 1 + (1 | judge)")
add("wine-interaction", "wine", "rating ~ temp * contact + (1 | judge)", link = "probit")
add("soup-symmetric", "soup", "SURENESS ~ PROD + (1 | RESP)", threshold = "symmetric")

add("wine-crossed-boundary", "wine", "rating ~ temp * contact + (1 | judge) + (1 | bottle)",
    link = "probit")
add("wine-crossed", "wine", "rating ~ 1 + (1 | judge) + (1 | bottle)", modes = TRUE)
add("wine-crossed-weights-offset", "wine",
    "rating ~ contact + offset(shift) + (1 | judge) + (1 | bottle)", weights = "count")
add("soup-slope", "soup", "SURENESS ~ PROD + (1 + PROD | RESP)", link = "probit")
add("soup-nested", "soup", "SURENESS ~ PROD + (1 | RESP/PROD)", link = "probit",
    threshold = "equidistant")
add("soup-crossed", "soup", "SURENESS ~ PROD + (1 | RESP) + (1 | PRODID)")

on_panels <- function(label, random, ...) {
  add(paste0("panels-", label), "panels", paste("y ~ x + arm +", random), ...)
}
# R cannot fit cauchit with anything but a lone intercept.
for (link in setdiff(LINKS, "cauchit")) {
  modes <- link == "logit"
  on_panels(paste0("slope-", link), "(1 + x | site)", link = link, modes = modes)
  on_panels(paste0("nested-", link), "(1 | site/panel)", link = link, modes = modes)
  on_panels(paste0("crossed-", link), "(1 | site) + (1 | item)", link = link, modes = modes)
}
on_panels("slope-alone", "(0 + x | site)")
on_panels("factor-slope", "(1 + arm | site)", threshold = "symmetric")
on_panels("two-slopes", "(1 + x + arm | site)", modes = TRUE)
on_panels("uncorrelated", "(x || site)", r_formula = "y ~ x + arm + (1 | site) + (0 + x | site)")
on_panels("slope-nested-crossed", "(1 + x | site) + (1 | site:panel) + (1 | item)",
          threshold = "equidistant")

# Only clmm2 takes these. Its Laplace curvature is wrong under a scale model, hence 15 nodes.
for (link in LINKS) {
  on <- function(label, formula, ...) {
    add(paste("wine", link, label, sep = "-"), "wine", formula, link = link, nAGQ = 15, ...)
  }
  on("scale", WINE, scale = "~ temp")
  if (link != "cauchit") on("nominal", "rating ~ temp + (1 | judge)", nominal = "~ contact")
}
add("wine-scale-nominal", "wine", "rating ~ temp + (1 | judge)", scale = "~ temp",
    nominal = "~ contact", nAGQ = 15)
add("wine-scale-equidistant-weights", "wine", WINE, scale = "~ contact",
    threshold = "equidistant", weights = "count", nAGQ = 15)
add("soup-scale", "soup", "SURENESS ~ PROD + (1 | RESP)", scale = "~ PROD", link = "probit",
    nAGQ = 15)
add("soup-scale-nominal", "soup", "SURENESS ~ PROD + (1 | RESP)", scale = "~ PROD",
    nominal = "~ DAY", nAGQ = 15)

# R calls the inner group of a/b "b:a".
group_name <- function(name) {
  switch(name, "panel:site" = "site:panel", "PROD:RESP" = "RESP:PROD", name)
}

# VarCorr's labels are reliable here: no two different factors have equally many levels.
random_terms <- function(fit, data) {
  covariances <- VarCorr(fit)
  lapply(seq_along(covariances), function(i) {
    covariance <- covariances[[i]]
    list(
      group = group_name(names(covariances)[i]),
      terms = I(patsy_names(colnames(covariance), data)),
      sd = numbers(attr(covariance, "stddev")),
      cor = if (nrow(covariance) == 1) matrix(1) else unname(attr(covariance, "correlation"))
    )
  })
}

conditional_modes <- function(fit, data) {
  modes <- ranef(fit)
  variances <- condVar(fit)
  lapply(seq_along(modes), function(i) {
    group <- group_name(names(modes)[i])
    labels <- strsplit(rownames(modes[[i]]), ":")
    if (group != names(modes)[i]) labels <- lapply(labels, rev)
    list(
      group = group,
      levels = I(vapply(labels, paste, "", collapse = ":")),
      terms = I(patsy_names(colnames(modes[[i]]), data)),
      estimate = unname(as.matrix(modes[[i]])),
      cond_var = unname(as.matrix(variances[[i]]))
    )
  })
}

run_clmm <- function(case, modes, r_formula) {
  data <- DATA[[case$dataset]]
  if (!is.null(r_formula)) case$formula <- r_formula
  fit <- fit_clmm(case)
  result <- list(
    fitted_by = "clmm", llf = fit$logLik, n_params = fit$edf, params = numbers(coef(fit)),
    bse = numbers(sqrt(diag(vcov(fit)))[seq_along(coef(fit))]),
    random = random_terms(fit, data)
  )
  if (modes) result$ranef <- conditional_modes(fit, data)
  result
}

run_clmm2 <- function(case) {
  group <- sub(".*\\(1 \\| (\\w+)\\).*", "\\1", case$formula)
  link <- opposite_link(argument(case, "link", "logit"))
  arguments <- r_arguments(case)
  arguments$formula <- NULL
  arguments$link <- if (link == "logit") "logistic" else link
  fit <- do.call("clmm2", c(arguments, list(
    location = as.formula(without_random_terms(case$formula)), random = as.name(group),
    nAGQ = case$kwargs$nAGQ, Hess = TRUE,
    control = clmm2.control(gradTol = 1e-5)
  )))
  fixed <- seq_len(length(coef(fit)) - 1)
  list(
    fitted_by = "clmm2", llf = fit$logLik, n_params = fit$edf, params = numbers(coef(fit)[fixed]),
    bse = numbers(sqrt(diag(vcov(fit)))[fixed]),
    random = list(list(
      group = group, terms = I("Intercept"), sd = numbers(fit$stDev), cor = matrix(1)
    ))
  )
}

run <- function(entry) {
  case <- entry$case
  case$design <- describe_design(case)
  if (argument(case, "link", "logit") == "cauchit") {
    case$approximate <-
      "R puts the outer thresholds at 1e5, which the Cauchy tail does not treat as infinite"
  }
  needs_clmm2 <- any(c("scale", "nominal") %in% names(case$kwargs))
  c(case, if (needs_clmm2) run_clmm2(case) else run_clmm(case, entry$modes, entry$r_formula))
}

write_reference("mixed", list(cases = lapply(cases, run)))
