# Reference values for clm. Run: Rscript tests/reference/fixed.R

source("tests/reference/common.R")

cases <- list()
add <- function(...) cases[[length(cases) + 1]] <<- new_case(...)

WINE <- "rating ~ temp + contact"
SOUP <- "SURENESS ~ PROD + DAY + SOUPTYPE"
HOUSING <- "Sat ~ Infl + Type + Cont"

for (link in c(LINKS, SHAPED_LINKS)) {
  for (threshold in THRESHOLDS) {
    on <- function(dataset, formula, ...) {
      add(paste(dataset, link, threshold, sep = "-"), dataset, formula,
          link = link, threshold = threshold, ...)
    }
    on("wine", WINE)
    on("soup", SOUP)
    on("income", "income ~ year", weights = "pct")
    on("housing", HOUSING, weights = "Freq")
  }
  on <- function(dataset, label, formula, ...) {
    add(paste(dataset, link, label, sep = "-"), dataset, formula, link = link, ...)
  }
  on("wine", "scale", WINE, scale = "~ temp")
  on("wine", "nominal", "rating ~ temp", nominal = "~ contact")
  on("wine", "offsets", paste(WINE, "+ offset(shift)"), scale = "~ contact + offset(spread)")
  on("soup", "scale", SOUP, scale = "~ PROD")
  on("soup", "nominal", "SURENESS ~ PROD", nominal = "~ DAY")
  on("soup", "scale-nominal", "SURENESS ~ PRODID", scale = "~ PROD", nominal = "~ DAY")
  on("housing", "scale", HOUSING, scale = "~ Cont", weights = "Freq")
}

for (threshold in THRESHOLDS) {
  on <- function(dataset, label, formula, ...) {
    add(paste(dataset, threshold, label, sep = "-"), dataset, formula, threshold = threshold, ...)
  }
  on("wine", "scale-nominal", "rating ~ temp", scale = "~ temp", nominal = "~ contact")
  on("soup", "two-nominal", "SURENESS ~ PROD", nominal = "~ DAY + GENDER", link = "probit")
  on("soup", "two-scale", SOUP, scale = "~ PROD + SOUPFREQ", link = "cloglog")
  on("income", "scale", "income ~ year", scale = "~ year", weights = "pct")
  on("housing", "scale-nominal", "Sat ~ Infl + Type", scale = "~ Infl", nominal = "~ Cont",
     weights = "Freq")
}

add("wine-null", "wine", "rating ~ 1")
add("wine-numeric", "wine", "rating ~ temp + dose", scale = "~ dose")
add("wine-count-weights", "wine", WINE, weights = "count")
add("wine-fractional-and-zero-weights", "wine", WINE, weights = "share")
add("wine-location-offset", "wine", paste(WINE, "+ offset(shift)"))
add("wine-offset-alone", "wine", "rating ~ offset(shift)")
add("wine-scale-offset", "wine", WINE, scale = "~ offset(spread)")
add("wine-everything", "wine", "rating ~ temp + dose + offset(shift)", link = "probit",
    scale = "~ temp + offset(spread)", nominal = "~ contact", weights = "count")
add("wine-interaction", "wine", "rating ~ temp * contact")
add("wine-numeric-interaction", "wine", "rating ~ dose * temp + contact")
add("wine-aliased", "wine", "rating ~ temp + warm + contact")
add("wine-aliased-by-nominal", "wine", WINE, nominal = "~ contact")
add("soup-interaction", "soup", "SURENESS ~ SOUPTYPE * SOUPFREQ + PROD")
add("soup-scale-interaction", "soup", "SURENESS ~ PROD * DAY", scale = "~ PROD * DAY")
add("soup-aliased-empty-cell", "soup", "SURENESS ~ PRODID * DAY")
add("soup-nominal-alone", "soup", "SURENESS ~ 1", nominal = "~ PROD")
add("housing-interactions", "housing", "Sat ~ Infl * Type * Cont", weights = "Freq")

# The shape's maximum is at its bound of zero, where R fails.
cases <- Filter(function(case) case$id != "wine-aranda-ordaz-symmetric2", cases)

# Zero-based rows of the data to predict for.
PREDICTED_ROWS <- list(wine = c(0, 15), soup = c(1, 1200), income = c(0, 7), housing = c(0, 71))

predictions <- function(case, fit) {
  rows <- PREDICTED_ROWS[[case$dataset]]
  newdata <- DATA[[case$dataset]][rows + 1, ]
  newdata[[case$design$response]] <- NULL
  predicted <- predict(fit, newdata, se.fit = TRUE)
  result <- list(rows = rows, prob = unname(predicted$fit))
  # R's standard errors are wrong when the scale is an offset and nothing else.
  if (is.null(case$design$scale_offset) || length(case$design$scale)) {
    result$std_error <- unname(predicted$se.fit)
  }
  result
}

run <- function(case) {
  fit <- fit_clm(case)
  link <- argument(case, "link", "logit")
  estimates <- coef(fit)
  errors <- rep(NA_real_, length(estimates))
  errors[!is.na(estimates)] <- tryCatch(sqrt(diag(vcov(fit))), error = function(e) NA)

  case$design <- describe_design(case)
  case$approximate <- if (link == "cauchit") {
    "R puts the outer thresholds at 1e5, which the Cauchy tail does not treat as infinite"
  } else if (link %in% SHAPED_LINKS) {
    "R stops short of the maximum and differentiates the shape numerically"
  }
  case$llf <- fit$logLik
  case$nobs <- nobs(fit)
  case$n_params <- fit$edf
  case$params <- numbers(estimates)
  case$bse <- numbers(errors)
  if (is.null(case$approximate)) {
    stopifnot(fit$maxGradient < 1e-8, is.finite(errors[!is.na(estimates)]))
    # R's predict mishandles aliased columns, and nominal effects on structured thresholds.
    structured_nominal <- length(case$design$nominal) && fit$threshold != "flexible"
    if (!anyNA(estimates) && !structured_nominal) case$predictions <- predictions(case, fit)
  }
  case
}

write_reference("fixed", list(cases = lapply(cases, run)))
