# Reference values from survey::svyolr, regTermTest and withReplicates, on simulated data.
# Estimates are the slopes and then the thresholds.
# Run from the repository's root: Rscript tests/reference/survey.R
suppressMessages(library(survey))
set.seed(19)

# Six strata of 3 to 8 units, numbered within strata. The weights depend on the response.
units <- data.frame(stratum = rep(1:6, 3:8), psu = sequence(3:8))
units$effect <- rnorm(nrow(units), sd = 0.6)
d <- units[rep(seq_len(nrow(units)), sample(8:16, nrow(units), TRUE)), ]
n <- nrow(d)
d$x <- round(rnorm(n) + d$effect / 2, 2)
d$arm <- sample(c("a", "b", "c"), n, TRUE)
d$y <- as.integer(cut(0.8 * d$x + 0.6 * (d$arm == "b") + d$effect + rlogis(n), c(-Inf, -1, 0.3, 1.5, Inf)))
d$w <- round(20 * d$stratum * runif(n, 0.5, 1.5) * (1 + d$y / 4), 1)
d$id <- paste(d$stratum, d$psu, sep = "-")
d$units <- c(5, 9, 30, 12, 7, 100)[d$stratum]  # the fifth stratum is sampled whole
d$share <- c(0.5, 0.4, 0.1, 0.3, 0.2, 0.05)[d$stratum]
d$people <- 150 * d$stratum
d$lone <- ifelse(d$id == "6-8", 7, d$stratum)
d$inside <- runif(n) < 0.7 & d$stratum != 1 & !d$id %in% c("2-1", "2-2", "2-3", "4-2")
d$gappy <- ifelse(runif(n) < 0.1 | d$id == "3-2", NA, d$x)
d$effect <- NULL
write.csv(d, "tests/reference/survey_data.csv", row.names = FALSE, quote = FALSE, na = "")
d$y <- factor(d$y)

design <- function(ids = ~1, ...) svydesign(ids, weights = ~w, data = d, nest = TRUE, ...)
stratified <- design(~psu, strata = ~stratum)
options(survey.lonely.psu = "adjust")
designs <- list(
  weights = design(),
  strata = design(strata = ~stratum),
  strata_fpc = design(strata = ~stratum, fpc = ~people),
  clusters = design(~id),
  both = stratified,
  both_fpc = design(~psu, strata = ~stratum, fpc = ~units),
  both_share = design(~psu, strata = ~stratum, fpc = ~share),
  lonely = design(~psu, strata = ~lone)
)

# Replicates are stored as each unit's multiplier, and given to R as complete weights.
multipliers <- list()
for (type in c("JK1", "JKn", "subbootstrap")) {
  base <- if (type == "JK1") designs$clusters else stratified
  made <- if (type == "subbootstrap") as.svrepdesign(base, type, replicates = 20) else as.svrepdesign(base, type)
  factors <- unclass(as.matrix(weights(made, "replication")))
  scale <- made$scale * made$rscales
  multipliers[[type]] <- list(factors = factors[!duplicated(d$id), ], scale = scale)
  designs[[type]] <- svrepdesign(
    data = d, repweights = factors * d$w, weights = ~w, type = "other", scale = 1, rscales = scale
  )
}

control <- list(reltol = 1e-15, maxit = 1000)
# regTermTest looks the design up again by name, so it is global.
fit <- function(name, formula, domain = FALSE, method = "logistic") {
  own <<- if (domain) subset(designs[[name]], inside) else designs[[name]]
  if (inherits(own, "svyrep.design")) {
    # svyolr gives standard errors of zero for these designs, so the replicates are fitted by polr.
    model <- withReplicates(own, function(w, data) {
      data$scaled <- w / mean(w)
      each <- suppressWarnings(MASS::polr(as.formula(formula), data, weights = scaled, control = control))
      c(coef(each), each$zeta)
    })
    arm <- which(startsWith(names(coef(model)), "arm"))
    test <- list(Ftest = coef(model)[arm] %*% solve(vcov(model)[arm, arm], coef(model)[arm]) / 2)
    complete <- complete.cases(own$variables[all.vars(as.formula(formula))])
    test$ddf <- degf(own[complete, ]) - (length(coef(model)) - 3)
    test$p <- pf(test$Ftest, 2, test$ddf, lower.tail = FALSE)
  } else {
    model <- svyolr(as.formula(formula), own, method = method, control = control)
    test <- regTermTest(model, ~arm)
  }
  list(
    design = name, formula = formula, domain = domain, method = method,
    estimates = unname(c(coef(model))), errors = unname(sqrt(diag(vcov(model)))),
    F = c(test$Ftest), den_df = test$ddf, p = c(test$p)
  )
}
fits <- list()
for (name in names(designs)) {
  for (formula in c("y ~ x + arm", "y ~ gappy + arm", "y ~ arm")) {
    for (domain in c(FALSE, TRUE)) fits[[length(fits) + 1]] <- fit(name, formula, domain)
  }
}
for (method in c("probit", "cloglog")) {
  fits[[length(fits) + 1]] <- fit("both_fpc", "y ~ x + arm", method = method)
}
result <- list(version = format(packageVersion("survey")), replicates = multipliers, fits = fits)
writeLines(jsonlite::toJSON(result, auto_unbox = TRUE, digits = I(10)), "tests/reference/survey.json")
