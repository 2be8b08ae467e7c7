# Formulas that R and clmpy read alike: fits, predictions on new rows, and rms's default knots.
# Run from the repository root. Writes formulas.json.
suppressMessages({
  library(ordinal)
  library(splines)
  library(jsonlite)
})
rcs <- rms::rcs

set.seed(15)
n <- 240
d <- data.frame(
  x = round(rnorm(n), 2), z = round(rnorm(n), 2), age = sample(20:79, n, TRUE),
  dose = pmax(0, round(rnorm(n, 0, 9), 1)), k = sample(c(2, 5, 10), n, TRUE),
  flag = runif(n) < 0.5, t = rbinom(n, 1, 0.5), f = sample(c("a", "b", "c"), n, TRUE),
  g = rep(1:20, 12)
)
latent <- with(d, 0.7 * x + sin(age / 12) + 0.5 * (f == "b") + rnorm(20)[g] + rlogis(n))
d$y <- cut(latent, c(-Inf, -1, 0.3, 1.5, Inf), labels = FALSE)
# R recomputes some terms on new rows, so its fitted values are the reference for these rows,
# which the tests predict one at a time. Natural splines also get new rows beyond the range.
few <- c(3, 17, 101)
beyond <- transform(d[few, ], age = c(5, 50.5, 95), x = c(-5, 0.123, 5))

terms <- c(
  "scale(age, center=40, scale=FALSE) * t", "scale(age, 40, 10)", "scale(age, scale=TRUE)",
  "scale(age, center=FALSE)", "scale(age, center=40)", "scale(age, scale=F)",
  "scale(log(age), TRUE, 2)", "factor(k)", "as.factor(k)", "factor(f, c('c', 'a', 'b'))",
  "factor(k, levels=c(10, 5, 2), labels=c('hi', 'mid', 'lo'))", "factor(t, 1:0)",
  "factor(f, labels=c('one', 'two', 'one'))", "factor(k, labels='L')",
  "relevel(factor(f), ref='b')", "relevel(factor(k), '5')", "relevel(factor(k), ref=3)",
  "as.numeric(factor(f))", "as.numeric(factor(k))", "as.numeric(as.character(factor(k)))",
  "as.character(k %% 4)", "ifelse(x > 0, '1', ifelse(z > 0, '2', '3'))",
  "as.numeric(flag)", "as.numeric(x > 0)", "as.integer(x)", "as.numeric(ordered(f, c('b', 'c', 'a')))",
  "poly(x, 3)", "poly(x, degree=2)", "poly(x, 2, raw=TRUE)", "poly(x, 2L, raw=T):f",
  "bs(age)", "bs(age, 5)", "bs(age, df=4, degree=2)", "bs(age, knots=c(40, 60), degree=1)",
  "bs(age, df=5, Boundary.knots=c(0, 100))", "bs(age, NULL, 50, 2, FALSE, c(10, 90))",
  "bs(dose, df=5, degree=1)", "ns(age)", "ns(age, 3)", "ns(x, df=4)", "ns(age, knots=c(35, 50))",
  "ns(age, 3, Boundary.knots=c(30, 70))", "ns(age, knots=quantile(age, 1:2/3))",
  "ns(age, knots=seq(30, 60, by=15)) + f", "ns(dose, 3)", "rcs(age, 3)", "rcs(x, 4)", "rcs(age)",
  "rcs(x, 7)", "rcs(age, c(30, 45, 70))", "rcs(dose, 4)", "cut(age, 3)",
  "cut(age, c(0, 40, 60, Inf))", "cut(age, breaks=c(20, 40, 79), right=FALSE, include.lowest=TRUE)",
  "cut(age, quantile(age), include.lowest=TRUE)", "cut(x, c(-Inf, 0, Inf), labels=c('lo', 'hi'))",
  "cut(age, seq(from=10, to=90, length.out=5), labels=FALSE)", "ifelse(x > 0, x, 0)",
  "ifelse(f == 'a' | flag, 'yes', 'no')", "ifelse(t, age, ifelse(z > 0, 1, 2))",
  "I(f %in% c('a', 'c'))", "I(age %in% 30:50)", "I(!f %in% 'b')", "I(x * k %in% c('2', '10'))",
  "I(k^2 %in% c(4, 100))", "I(-k %in% -5:-2 + 0)", "I(k == '5')",
  "I(z > 0 & flag)", "I(z > 0 & x < 1 | age >= 60)", "I(t & !flag)", "I(!x > 0 | f != 'a')",
  "I((x > 0) + (z > 0))", "I(factor(f) == 'b')", "x + (age > 50)", "(age > 50) * f",
  "I(x > 0 | z > 0)", "(flag & z <= 0):x", "I(age %% 7 + age %/% 10)", "log(age, base=2)",
  "I((age - mean(age)) / sd(age))", "I(age > median(age))", "I(x - mean(x[f == 'a']))"
)
responses <- c(
  "ordered(y, c(4, 3, 2, 1))", "factor(y, levels=4:1, ordered=TRUE)", "cut(y, c(0, 1, 3, 4))",
  "ordered(y, labels=c('none', 'some', 'much', 'all'))", "factor(ifelse(y > 2, 3, y))"
)

reference <- function(response, location, scale = NULL, nominal = NULL) {
  mixed <- grepl("| g)", location, fixed = TRUE)
  if (!is.null(nominal)) d$w <- eval(str2lang(nominal), d) # clm fails on a call in nominal
  rating <- as.factor(eval(str2lang(response), d))
  arguments <- list(as.formula(paste("rating ~", location)), data = cbind(d, rating))
  if (!is.null(scale)) arguments$scale <- as.formula(paste("~", scale))
  if (!is.null(nominal)) arguments$nominal <- ~w
  fit <- do.call(if (mixed) clmm else clm, arguments)
  case <- list(
    id = paste(c(response, "~", location, scale, nominal), collapse = " "),
    formula = paste(response, "~", location), scale = scale, nominal = nominal,
    llf = as.numeric(logLik(fit)), coefficients = I(unname(coef(fit)))
  )
  inputs <- setdiff(names(d), "y")
  if (!mixed) case$few <- list(level = as.integer(rating)[few] - 1, p = fit$fitted.values[few])
  if (grepl("^ns\\((age|x)", location) && !mixed) {
    case$beyond <- unname(predict(fit, beyond[inputs])$fit)
  }
  Filter(Negate(is.null), case)
}
cases <- c(
  lapply(terms, function(term) reference("y", term)),
  lapply(responses, reference, "x"),
  list(
    reference("y", "x", scale = "ns(age, 2) + (z > 0 & flag)"),
    reference("y", "x", nominal = "cut(age, c(0, 50, 99))"),
    reference("y", "ns(age, 3) + (x > 0) + (1 | g)"),
    reference("y", "x + (0 + scale(z, 0, 2) | g)")
  )
)

knots <- list()
while (length(knots) < 80) {
  size <- sample(c(30, 70, 110, 400), 1)
  x <- sample(sample(c(6, 9, 25, 300), 1), size, TRUE)
  x <- pmin(pmax(x, quantile(x, sample(c(0, 0.2), 1), type = 1)), quantile(x, sample(c(1, 0.8), 1), type = 1))
  k <- sample(3:7, 1)
  found <- NULL
  capture.output(try(found <- suppressWarnings(attr(rcs(x, k), "parms")), silent = TRUE))
  if (!is.null(found)) {
    counts <- table(x)
    knots[[length(knots) + 1]] <- list(
      id = paste("knots", length(knots) + 1), values = as.numeric(names(counts)),
      counts = as.vector(counts), size = k, knots = found
    )
  }
}

json <- function(x) toJSON(x, auto_unbox = TRUE, digits = I(10), dataframe = "columns")
lines <- function(cases) paste0("[\n", paste(sapply(cases, json), collapse = ",\n"), "\n]")
versions <- lapply(c(R = "base", ordinal = "ordinal", rms = "rms"), function(p) format(packageVersion(p)))
writeLines(
  paste0(
    '{"versions": ', json(versions), ',\n"data": ', json(as.list(d)), ',\n"few": ', json(few - 1),
    ',\n"beyond": ', json(as.list(beyond)), ',\n"cases": ', lines(cases), ',\n"knots": ', lines(knots), "}"
  ),
  "tests/reference/formulas.json"
)
