# Contrasts, nested factors, tests of non-linearity and the delta method, from emmeans and rms.
# Run from the repository root. Writes contrasts.json.
source("tests/reference/common.R")
suppressMessages({
  library(survey)
  library(rms)
  library(emmeans)  # last, since rms has a contrast() too
})
emm_options(msg.nesting = FALSE, msg.interaction = FALSE)
set.seed(20)

fit_case <- function(case) if (grepl("|", case$formula, fixed = TRUE)) fit_clmm(case) else fit_clm(case)
figures <- function(table) {
  column <- function(...) numbers(table[[intersect(c(...), names(table))[1]]])
  list(
    estimate = column("estimate", "ratio", "odds.ratio", "emmean", "mean.class"),
    std_error = column("SE"), p_value = column("p.value"),
    lower = column("asymp.LCL", "lower.CL"), upper = column("asymp.UCL", "upper.CL")
  )
}
MODES <- c(latent = "latent", mean = "mean.class")

# Contrasts. `call` holds the arguments of clmpy's contrasts().
homes <- new_case("", "housing", "Sat ~ Infl * Type + Cont", weights = "Freq")
judged <- new_case("", "wine", "rating ~ temp * contact + (1 | judge)")
contrast_case <- function(id, case, factors, which, call, by = NULL) {
  means <- emmeans(fit_case(case), factors, by = by, mode = MODES[[which]])
  if (identical(call$comparison, "ratio")) means <- regrid(means, "log")
  reverse <- isTRUE(call$reverse)
  found <- switch(call$method,
    interaction = contrast(means, interaction = "pairwise"),
    effect = contrast(means, "eff"),
    control = contrast(means, "trt.vs.ctrl", reverse = reverse),
    pairwise = pairs(means, reverse = reverse)
  )
  adjust <- if (call$adjust == "dunnett") "mvt" else call$adjust
  table <- summary(found, infer = TRUE, adjust = adjust, type = "response")
  case$id <- id
  c(case, list(factors = I(factors), by = by, which = which, call = call, table = figures(table)))
}
call <- function(method, adjust, ...) list(method = method, adjust = adjust, ...)
both <- c("Infl", "Type")
contrasts <- list(
  contrast_case("interaction", homes, both, "latent", call("interaction", "sidak")),
  contrast_case("interaction of means", homes, c(both, "Cont"), "mean", call("interaction", "fdr")),
  contrast_case("mixed interaction", judged, c("temp", "contact"), "latent", call("interaction", "none")),
  contrast_case("effect", homes, "Type", "latent", call("effect", "fdr"), by = "Infl"),
  contrast_case("effect, mvt", homes, "Type", "mean", call("effect", "dunnett"), by = "Infl"),
  contrast_case("dunnett", homes, "Type", "latent", call("control", "dunnett"), by = "Infl"),
  contrast_case("dunnett, 12 cells", homes, both, "latent", call("control", "dunnett")),
  contrast_case("mixed dunnett", judged, c("temp", "contact"), "latent", call("control", "dunnett")),
  contrast_case("reversed control", homes, "Type", "mean", call("control", "holm", reverse = TRUE)),
  contrast_case("reversed pairs", homes, "Infl", "latent", call("pairwise", "tukey", reverse = TRUE)),
  contrast_case("ratio", homes, "Type", "mean", call("control", "dunnett", comparison = "ratio")),
  contrast_case("ratio of ratios", homes, both, "mean", call("interaction", "none", comparison = "ratio"))
)

# Nested factors. In the soup data, one product is the reference and five are test products.
# The scale is the latent one, since emmeans fails on the mean class of a nested grid.
nested_case <- function(id, formula, factors, weights = "equal") {
  case <- new_case(id, "soup", formula)
  means <- emmeans(fit_case(case), factors, mode = "latent", weights = weights)
  tables <- list(means = numbers(summary(means)$emmean), pairs = figures(summary(pairs(means), infer = TRUE)))
  c(case, list(factors = factors, weights = weights), tables)
}
nested <- list(
  nested_case("outer", "SURENESS ~ PROD + PRODID + GENDER", "PROD"),
  nested_case("outer, as a / b", "SURENESS ~ PROD / PRODID + GENDER", "PROD"),
  nested_case("inner", "SURENESS ~ PROD + PRODID + GENDER", "PRODID"),
  nested_case("another factor", "SURENESS ~ PROD + PRODID + GENDER", "GENDER"),
  nested_case("proportional", "SURENESS ~ PROD + PRODID", "PROD", "proportional"),
  nested_case("in the formula", "SURENESS ~ DAY / PRODID", "DAY")
)

# Non-linearity, by Wald and likelihood-ratio tests.
n <- 300
d <- data.frame(x = round(runif(n, 1, 9), 2), z = round(rnorm(n), 2), g = factor(sample(letters[1:3], n, TRUE)))
d$y <- 1 + findInterval(sin(d$x / 2) + 0.3 * d$z^2 + 0.1 * d$x * (d$g == "b") + rlogis(n), c(-0.5, 0.7, 2))
curve_case <- function(id, formula, r_formula, rows) {
  fit <- lrm(r_formula, d, x = TRUE, y = TRUE, eps = 1e-10)
  tests <- sapply(c(Wald = "Chisq", LR = "LR"), simplify = FALSE, function(test) {
    table <- anova(fit, test = test)
    at <- sapply(rows, function(after) grep(after, rownames(table))[1] + 1)
    stopifnot(grepl("Nonlinear", rownames(table)[at]))
    list(statistic = numbers(table[at, 1]), df = numbers(table[at, 2]), p_value = numbers(table[at, 3]))
  })
  list(id = id, formula = formula, terms = I(names(rows)), tests = tests)
}
curves <- list(
  curve_case("additive", "y ~ rcs(x, 4) + poly(z, 3) + g", y ~ rcs(x, 4) + pol(z, 3) + g,
    c("rcs(x, 4)" = "^x", "poly(z, 3)" = "^z")),
  curve_case("natural", "y ~ ns(x, knots=c(4, 6), Boundary.knots=c(2, 8)) + z", y ~ rcs(x, c(2, 4, 6, 8)) + z,
    c("ns(x, knots=c(4, 6), Boundary.knots=c(2, 8))" = "^x")),
  curve_case("of a log", "y ~ rcs(log(x), 3) + z", y ~ rcs(log(x), 3) + z, c("rcs(log(x), 3)" = "^x")),
  curve_case("interaction", "y ~ rcs(x, 4) * g", y ~ rcs(x, 4) * g, c("rcs(x, 4):g" = "^x \\* g")),
  curve_case("two splines", "y ~ rcs(x, 3) * rcs(z, 3)", y ~ rcs(x, 3) * rcs(z, 3),
    c("rcs(x, 3):rcs(z, 3)" = "^x \\* z"))
)

estimates <- function(fit, own) structure(coef(fit)[own], var = vcov(fit)[own, own], class = "svystat")

# A survey fit, on the data of after_survey.R.
s <- as.data.frame(jsonlite::fromJSON("tests/reference/after_survey.json", simplifyDataFrame = FALSE)$cases[[1]]$data)
s <- transform(s, y = factor(y), f = factor(f), g = factor(g))
design <- svydesign(~unit, strata = ~stratum, weights = ~w, fpc = ~size, data = s)
fit <- svyolr(y ~ x + I(x^2) + I(x^3) + f * g, design, control = list(reltol = 1e-15, maxit = 1000))
test <- regTermTest(fit, ~ I(x^2) + I(x^3))
means <- emmeans(ref_grid(fit, mode = "latent", df = test$ddf, data = s, vcov. = vcov(fit)), ~ f * g)
shown <- function(found, adjust) figures(summary(found, infer = TRUE, adjust = adjust, df = test$ddf))
ratio <- svycontrast(estimates(fit, c("fb", "gyes")), quote(fb / gyes))
surveys <- list(list(
  id = "stratified clusters",
  nonlinear = list(f = drop(test$Ftest), den_df = test$ddf, p_value = drop(test$p)),
  dunnett = shown(contrast(means, "trt.vs.ctrl"), "mvt"),
  interaction = shown(contrast(means, interaction = "pairwise"), "fdr"),
  ratio = numbers(c(coef(ratio), SE(ratio)))
))

# A ratio of coefficients and an odds ratio, by survey's symbolic delta method.
delta_case <- function(id, formula) {
  case <- new_case(id, "wine", formula)
  fit <- fit_case(case)
  own <- estimates(fit, c("tempwarm", "contactyes"))
  found <- svycontrast(own, list(a = quote(tempwarm / contactyes), b = quote(exp(tempwarm))))
  c(case, list(estimate = numbers(coef(found)), std_error = numbers(SE(found))))
}
functions <- list(
  delta_case("fixed", "rating ~ temp + contact"),
  delta_case("mixed", "rating ~ temp + contact + (1 | judge)")
)

write_reference("contrasts", list(
  contrasts = contrasts, nested = nested, curves = curves, curve_data = list(as.list(d)),
  surveys = surveys, functions = functions
), c("ordinal", "emmeans", "mvtnorm", "rms", "survey"))
