# Reference values for tests, intervals and marginal means.
# Run: Rscript tests/reference/inference.R

source("tests/reference/common.R")

WINE <- "rating ~ temp + contact"
HOUSING <- "Sat ~ Infl + Type + Cont"
JUDGE <- "+ (1 | judge)"

MODELS <- list(
  new_case("wine", "wine", WINE),
  new_case("wine-null", "wine", "rating ~ 1"),
  new_case("wine-temp", "wine", "rating ~ temp"),
  new_case("wine-interaction", "wine", "rating ~ temp * contact"),
  new_case("wine-numeric", "wine", "rating ~ temp * dose + contact", link = "probit"),
  new_case("wine-equidistant", "wine", WINE, threshold = "equidistant"),
  new_case("wine-symmetric", "wine", WINE, threshold = "symmetric"),
  new_case("wine-cloglog", "wine", WINE, link = "cloglog"),
  new_case("wine-scale", "wine", WINE, scale = "~ temp"),
  new_case("wine-nominal", "wine", "rating ~ temp", nominal = "~ contact"),
  new_case("wine-offset", "wine", paste(WINE, "+ offset(shift)"), link = "loglog"),
  new_case("wine-weights", "wine", WINE, weights = "count"),
  new_case("soup", "soup", "SURENESS ~ PROD + DAY + SOUPTYPE", link = "probit"),
  new_case("soup-interaction", "soup", "SURENESS ~ PROD + SOUPTYPE * SOUPFREQ"),
  new_case("soup-equidistant", "soup", "SURENESS ~ PROD + DAY", threshold = "equidistant"),
  new_case("soup-scale", "soup", "SURENESS ~ PROD + DAY + SOUPTYPE", link = "probit",
           scale = "~ PROD"),
  new_case("soup-scale-nominal", "soup", "SURENESS ~ PROD + SOUPTYPE", link = "probit",
           scale = "~ PROD", nominal = "~ DAY"),
  new_case("income", "income", "income ~ year", weights = "pct"),
  new_case("housing", "housing", HOUSING, weights = "Freq"),
  new_case("housing-interaction", "housing", "Sat ~ Infl * Type + Cont", weights = "Freq"),
  new_case("wine-mixed", "wine", paste(WINE, JUDGE)),
  new_case("wine-mixed-temp", "wine", paste("rating ~ temp", JUDGE)),
  new_case("wine-mixed-interaction", "wine", paste("rating ~ temp * contact", JUDGE)),
  new_case("wine-mixed-quadrature", "wine", paste(WINE, JUDGE), link = "probit", nAGQ = 10),
  new_case("soup-mixed", "soup", "SURENESS ~ PROD + DAY + SOUPTYPE + (1 | RESP)", link = "probit")
)
names(MODELS) <- vapply(MODELS, function(case) case$id, "")

is_mixed <- function(case) grepl("|", case$formula, fixed = TRUE)
fit_case <- function(case, ...) if (is_mixed(case)) fit_clmm(case, ...) else fit_clm(case, ...)
FITS <- lapply(MODELS, fit_case)

# An entry for each model in `ids`: its call, and what `compute(case, fit)` returns.
for_models <- function(ids, compute) {
  lapply(ids, function(id) c(MODELS[[id]], compute(MODELS[[id]], FITS[[id]])))
}

# Term tests ---------------------------------------------------------------------------------------

term_table <- function(table) {
  table <- table[rownames(table) != "<none>", ]
  list(
    terms = I(rownames(table)), df = numbers(table$Df), statistic = numbers(table$LRT),
    p_value = numbers(table[[grep("^Pr", names(table))]])
  )
}

drop1_tests <- for_models(
  c("wine", "wine-temp", "wine-interaction", "wine-numeric", "wine-equidistant", "wine-scale",
    "wine-nominal", "wine-offset", "wine-weights", "soup", "soup-interaction",
    "soup-scale-nominal", "income", "housing", "housing-interaction", "wine-mixed",
    "wine-mixed-interaction", "wine-mixed-quadrature", "soup-mixed"),
  function(case, fit) term_table(drop1(fit, test = "Chisq"))
)

# Each scope includes the terms already fitted. `new_columns` marks one that needs further data.
SCOPES <- list(
  "wine" = "~ temp * contact", "wine-temp" = "~ temp * contact + dose",
  "wine-scale" = "~ temp * contact", "soup" = "~ (PROD + DAY + SOUPTYPE)**2",
  "housing" = "~ (Infl + Type + Cont)**2", "wine-mixed" = "~ temp * contact"
)
add1_tests <- for_models(names(SCOPES), function(case, fit) {
  scope <- as.formula(SCOPES[[case$id]])
  candidates <- add.scope(as.formula(without_random_terms(case$formula)), scope)
  c(
    list(scope = SCOPES[[case$id]]),
    list(new_columns = !all(all.vars(scope) %in% all.vars(as.formula(case$formula)))),
    term_table(add1(fit, candidates, test = "Chisq"))
  )
})

ASSUMPTIONS <- c("wine", "wine-equidistant", "wine-scale", "soup", "soup-equidistant", "soup-scale",
                 "income", "housing")
# No cold wine is rated 5 and no warm one 1, so free thresholds by temp have no finite maximum.
nominal_tests <- for_models(setdiff(ASSUMPTIONS, "wine-scale"), function(case, fit) {
  c(term_table(nominal_test(fit)), if (case$id == "wine") list(separated = I("temp")))
})
scale_tests <- for_models(ASSUMPTIONS, function(case, fit) term_table(scale_test(fit)))

# Type 3: the plain Wald test of each term's coefficients under sum-to-zero coding.
wald_type3 <- function(case, fit) {
  previous <- options(contrasts = c("contr.sum", "contr.sum"))
  on.exit(options(previous))
  fit <- fit_case(case)
  formula <- as.formula(without_random_terms(case$formula))
  term <- attr(model.matrix(formula, DATA[[case$dataset]]), "assign")[-1]
  statistic <- vapply(unique(term), function(k) {
    at <- length(fit$alpha) + which(term == k)
    sum(coef(fit)[at] * solve(vcov(fit)[at, at], coef(fit)[at]))
  }, 0)
  df <- tabulate(term)
  list(
    terms = I(labels(terms(formula))), df = numbers(df), statistic = numbers(statistic),
    p_value = numbers(pchisq(statistic, df, lower.tail = FALSE))
  )
}
type3_tests <- for_models(
  c("wine", "wine-interaction", "wine-numeric", "wine-scale", "soup-interaction",
    "housing-interaction", "wine-mixed-interaction"),
  wald_type3
)

# Models come smallest first. R's p-value is the plain chi-square's, also when a variance is tested.
compare <- function(id, ...) {
  ids <- c(...)
  fits <- unname(FITS[ids])
  table <- do.call(anova, fits)
  stopifnot(table$logLik == vapply(fits, function(fit) fit$logLik, 0))
  list(
    id = id, models = unname(MODELS[ids]), n_params = numbers(table$no.par),
    llf = numbers(table$logLik), aic = numbers(table$AIC), df = numbers(table$df),
    statistic = numbers(table$LR.stat), p_value = numbers(table[["Pr(>Chisq)"]])
  )
}
comparisons <- list(
  compare("location", "wine-null", "wine-temp", "wine", "wine-interaction"),
  compare("thresholds", "wine-equidistant", "wine-symmetric", "wine"),
  compare("scale", "wine", "wine-scale"),
  compare("nominal", "wine", "wine-nominal"),
  compare("scale-then-nominal", "soup", "soup-scale", "soup-scale-nominal"),
  compare("weights", "housing", "housing-interaction"),
  compare("mixed", "wine-mixed-temp", "wine-mixed", "wine-mixed-interaction"),
  compare("variance", "wine", "wine-mixed")
)

# Profile limits -----------------------------------------------------------------------------------

# R's confint interpolates. This holds one coefficient fixed as an offset and finds the roots.
profile_limits <- function(case, fit, alpha = 0.05) {
  data <- DATA[[case$dataset]]
  design <- describe_design(case)
  matrices <- list(
    location = model.matrix(as.formula(without_random_terms(case$formula)), data),
    scale = model.matrix(as.formula(argument(case, "scale", "~ 1")), data)
  )
  random <- sub(without_random_terms(case$formula), "", case$formula, fixed = TRUE)

  profile_llf <- function(held_part, held, value) {
    sides <- list()
    for (part in names(matrices)) {
      x <- matrices[[part]][, -1, drop = FALSE]
      offset <- design[[paste0(part, "_offset")]]
      offset <- if (is.null(offset)) 0 else data[[offset]]
      terms <- "1"
      for (j in seq_len(ncol(x))) {
        if (part == held_part && j == held) {
          offset <- offset + value * x[, j]
        } else {
          data[[paste0(part, j)]] <- x[, j]
          terms <- c(terms, paste0(part, j))
        }
      }
      data[[paste0(part, "_offset")]] <- offset
      if (any(offset != 0)) terms <- c(terms, sprintf("offset(%s_offset)", part))
      sides[[part]] <- paste("~", paste(terms, collapse = " + "))
    }
    case$formula <- paste(design$response, sides$location, random)
    if (length(design$scale)) case$kwargs$scale <- sides$scale
    fit_case(case, data)$logLik
  }

  parts <- rep(names(matrices), c(length(design$location), length(design$scale)))
  places <- c(seq_along(design$location), seq_along(design$scale))
  limits <- vapply(seq_along(parts), function(i) {
    at <- length(fit$alpha) + i
    excess <- function(value) {
      2 * (fit$logLik - profile_llf(parts[i], places[i], value)) - qchisq(1 - alpha, 1)
    }
    reach <- qnorm(1 - alpha / 2) * sqrt(vcov(fit)[at, at]) * c(0.5, 1.6)
    vapply(c(-1, 1), function(side) {
      uniroot(excess, coef(fit)[[at]] + side * reach, tol = 1e-9)$root
    }, 0)
  }, c(0, 0))
  if (!is_mixed(case)) stopifnot(abs(t(limits) - confint(fit, level = 1 - alpha)) < 1e-3)
  list(
    alpha = alpha, names = I(c(design$location, sprintf("scale.%s", design$scale))),
    lower = numbers(limits[1, ]), upper = numbers(limits[2, ])
  )
}
profiles <- c(
  for_models(
    c("wine", "wine-interaction", "wine-numeric", "wine-equidistant", "wine-cloglog", "wine-scale",
      "wine-nominal", "wine-offset", "wine-weights", "soup-scale-nominal", "income", "housing",
      "wine-mixed", "wine-mixed-quadrature"),
    profile_limits
  ),
  for_models("wine-symmetric", function(case, fit) profile_limits(case, fit, alpha = 0.01))
)

# Sandwich errors ----------------------------------------------------------------------------------

# Unweighted fits only: R's sandwich squares the weights.
sandwiches <- for_models(
  c("wine", "wine-interaction", "wine-numeric", "wine-cloglog", "soup"),
  function(case, fit) {
    cluster <- c(wine = "judge", soup = "RESP")[[case$dataset]]
    clustered <- sandwich::vcovCL(
      fit, cluster = DATA[[case$dataset]][[cluster]], type = "HC0", cadjust = FALSE
    )
    list(
      design = describe_design(case), params = numbers(coef(fit)),
      robust_bse = numbers(sqrt(diag(sandwich::sandwich(fit)))),
      cluster = cluster, cluster_bse = numbers(sqrt(diag(clustered)))
    )
  }
)

# Predictions --------------------------------------------------------------------------------------

# Zero-based rows of the data to predict for.
PREDICTED_ROWS <- list(
  wine = c(0, 2, 12, 15), soup = c(1, 1200), income = c(0, 7), housing = c(0, 71)
)

# Matrices are rows by levels. R's limits for cumulative probabilities can leave [0, 1], so only
# those for probabilities, which are symmetric on the logit scale, are kept.
predictions <- for_models(
  c("wine", "wine-numeric", "wine-equidistant", "wine-cloglog", "wine-scale", "wine-nominal",
    "wine-offset", "soup-scale-nominal", "income", "housing"),
  function(case, fit) {
    design <- describe_design(case)
    rows <- PREDICTED_ROWS[[case$dataset]]
    newdata <- DATA[[case$dataset]][rows + 1, ]
    newdata[[design$response]] <- NULL
    prob <- predict(fit, newdata, se.fit = TRUE, interval = TRUE)
    cumprob <- predict(fit, newdata, type = "cum.prob", se.fit = TRUE)
    list(
      design = design, params = numbers(coef(fit)), rows = rows,
      prob = lapply(
        list(estimate = prob$fit, std_error = prob$se.fit, lower = prob$lwr, upper = prob$upr),
        unname
      ),
      cumprob = lapply(list(estimate = cumprob$cprob1, std_error = cumprob$se.cprob1), unname)
    )
  }
)

# Marginal means -----------------------------------------------------------------------------------

EMMEANS_MODES <- c(latent = "latent", prob = "prob", cumprob = "cum.prob", mean = "mean.class")

# Column by column, in clmpy's names. `level` is a response level, or for "cumprob" a cut: "1|2".
means_table <- function(grid, level) {
  table <- as.data.frame(summary(grid, infer = TRUE))
  renamed <- c(
    SE = "std_error", asymp.LCL = "lower", asymp.UCL = "upper", z.ratio = "statistic",
    p.value = "p_value", setNames("estimate", names(table)[match("SE", names(table)) - 1]),
    setNames(rep("level", length(level)), level)
  )
  table$df <- NULL
  names(table) <- ifelse(names(table) %in% names(renamed), renamed[names(table)], names(table))
  lapply(table, function(column) I(if (is.numeric(column)) column else as.character(column)))
}

# Latent means have the mean threshold subtracted. Contrasts are Tukey-adjusted, limits included,
# within each `by` group and response level.
means <- function(id, factors, by = NULL, at = NULL, weights = "equal",
                  which = names(EMMEANS_MODES)) {
  case <- MODELS[[id]]
  lapply(which, function(scale) {
    level <- switch(scale, prob = all.vars(as.formula(case$formula))[1], cumprob = "cut")
    grid <- suppressMessages(emmeans::emmeans(
      FITS[[id]], factors, by = c(by, level), at = as.list(at), weights = weights,
      mode = EMMEANS_MODES[[scale]]
    ))
    variant <- c(if (!is.null(by)) c("by", by), if (!is.null(at)) "at", setdiff(weights, "equal"))
    case$id <- paste(c(id, factors, variant, scale), collapse = "-")
    table <- means_table(grid, level)
    table[c("statistic", "p_value")] <- NULL
    c(case, list(
      factors = I(factors), by = if (!is.null(by)) I(by), at = at, weights = weights, which = scale,
      means = table, contrasts = means_table(pairs(grid, adjust = "tukey"), level)
    ))
  })
}
marginal_means <- c(
  means("wine", "temp"),
  means("wine-interaction", c("temp", "contact")),
  means("wine-interaction", "temp", by = "contact"),
  means("wine-numeric", "temp"),
  means("wine-numeric", "temp", at = list(dose = 2)),
  means("wine-equidistant", "contact"),
  means("wine-cloglog", "temp"),
  means("wine-scale", "temp", which = c("prob", "cumprob", "mean")),
  means("wine-nominal", "contact", which = c("prob", "cumprob", "mean")),
  means("soup", "SOUPTYPE"),
  means("soup", "SOUPTYPE", weights = "proportional", which = c("latent", "mean")),
  means("housing", "Type"),
  means("housing-interaction", "Infl", by = "Type", which = c("latent", "mean")),
  means("wine-mixed", "temp"),
  means("wine-mixed-interaction", c("temp", "contact"), which = c("latent", "mean")),
  means("soup-mixed", "SOUPTYPE")
)

write_reference(
  "inference",
  list(
    drop1 = drop1_tests, add1 = add1_tests, nominal_test = nominal_tests, scale_test = scale_tests,
    type3 = type3_tests, anova = comparisons, profile = profiles, sandwich = sandwiches,
    predict = predictions, marginal_means = marginal_means
  ),
  packages = c("ordinal", "sandwich", "emmeans")
)
