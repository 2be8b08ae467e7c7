# Data, naming and output shared by the reference scripts. Run those from the repository root.

suppressPackageStartupMessages(library(ordinal))
options(contrasts = c("contr.treatment", "contr.treatment"), warn = 1)

LINKS <- c("logit", "probit", "cloglog", "loglog", "cauchit")
SHAPED_LINKS <- c("aranda-ordaz", "log-gamma")
THRESHOLDS <- c("flexible", "equidistant", "symmetric", "symmetric2")

# Columns that a data set lacks and the cases need. The JSON files carry them.
wine_row <- 0:71
EXTRA_COLUMNS <- list(wine = list(
  count = 1 + (wine_row * 5) %% 7 %% 3,
  share = ((wine_row * 3) %% 11) / 4,
  shift = ((wine_row * 7) %% 13 - 4) / 10,
  spread = ((wine_row * 4) %% 9 - 3) / 20,
  dose = ((wine_row * 11) %% 17 - 6) / 4,
  warm = as.numeric(read.csv("datasets/wine.csv")$temp == "warm")
))

# `orders` lists the factors; NULL stands for sorted order.
read_data <- function(path, orders) {
  data <- read.csv(path)
  for (name in names(orders)) {
    order <- if (is.null(orders[[name]])) sort(unique(data[[name]])) else orders[[name]]
    data[[name]] <- factor(data[[name]], levels = order)
    stopifnot(!anyNA(data[[name]]))
  }
  data
}

grades <- c("Low", "Medium", "High")
DATA <- list(
  wine = cbind(
    read_data("datasets/wine.csv", list(
      rating = NULL, temp = NULL, contact = NULL, bottle = NULL, judge = NULL
    )),
    EXTRA_COLUMNS$wine
  ),
  soup = read_data("datasets/soup.csv", list(
    RESP = NULL, PROD = NULL, PRODID = NULL, SURENESS = NULL, DAY = NULL, COLD = NULL,
    SOUPTYPE = c("Self-made", "Canned", "Dry-mix"),
    SOUPFREQ = c(">1/week", "1-4/month", "<1/month"),
    GENDER = c("Male", "Female"), EASY = NULL, AGEGROUP = NULL, LOCATION = NULL
  )),
  income = read_data("datasets/income.csv", list(
    year = NULL, income = c("0-3", "3-5", "5-7", "7-10", "10-12", "12-15", "15+")
  )),
  housing = read_data("datasets/housing.csv", list(
    Sat = grades, Infl = grades, Type = c("Tower", "Apartment", "Atrium", "Terrace"),
    Cont = c("Low", "High")
  ))
)

# A clmpy call: `...` holds its keyword arguments.
new_case <- function(id, dataset, formula, ...) {
  kwargs <- list(...)
  names(kwargs) <- as.character(names(kwargs))
  list(id = id, dataset = dataset, formula = formula, kwargs = kwargs)
}

argument <- function(case, name, default = NULL) {
  if (is.null(case$kwargs[[name]])) default else case$kwargs[[name]]
}

r_link <- function(link) if (link == "aranda-ordaz") "Aranda-Ordaz" else link

# The same call as arguments for clm or clmm.
r_arguments <- function(case, data = DATA[[case$dataset]]) {
  arguments <- list(
    formula = as.formula(case$formula), data = data,
    link = r_link(argument(case, "link", "logit")),
    threshold = argument(case, "threshold", "flexible")
  )
  for (part in intersect(c("scale", "nominal"), names(case$kwargs))) {
    arguments[[part]] <- as.formula(case$kwargs[[part]])
  }
  if (!is.null(argument(case, "weights"))) arguments$weights <- as.name(case$kwargs$weights)
  arguments
}

# With convergence = "silent", nominal_test would leave every row blank.
CLM_CONTROL <- list(gradTol = 1e-10, relTol = 1e-10, maxIter = 500)

fit_clm <- function(case, data = DATA[[case$dataset]]) {
  arguments <- r_arguments(case, data)
  arguments$control <- if (argument(case, "link", "logit") %in% SHAPED_LINKS) {
    list(convergence = "silent")
  } else {
    CLM_CONTROL
  }
  suppressMessages(do.call("clm", arguments))
}

has_lone_intercept <- function(case) {
  random <- regmatches(case$formula, gregexpr("\\([^()]*\\|[^()]*\\)", case$formula))[[1]]
  length(random) == 1 && grepl("^\\(1 \\| \\w+\\)$", random)
}

# R's special route for a lone random intercept fits loglog when asked for cloglog, and the reverse.
opposite_link <- function(link) switch(link, cloglog = "loglog", loglog = "cloglog", link)

# That route's Laplace value is also off by about 1e-4, so it is kept for what the general one
# cannot do: quadrature and cauchit. An inner tolerance below 1e-6 spoils the standard errors.
fit_clmm <- function(case, data = DATA[[case$dataset]]) {
  arguments <- r_arguments(case, data)
  arguments$nAGQ <- argument(case, "nAGQ", 1)
  special <- has_lone_intercept(case) && (arguments$nAGQ != 1 || arguments$link == "cauchit")
  if (special) arguments$link <- opposite_link(arguments$link)
  arguments$control <- clmm.control(useMatrix = !special, gradTol = 1e-5)
  do.call("clmm", arguments)
}

# "tempwarm:dose" becomes "temp[T.warm]:dose".
patsy_names <- function(columns, data) {
  known <- c("(Intercept)" = "Intercept")
  for (name in names(data)) {
    labels <- levels(data[[name]])
    if (is.null(labels)) {
      known[name] <- name
    } else {
      known[paste0(name, labels)] <- sprintf("%s[T.%s]", name, labels)
    }
  }
  vapply(strsplit(as.character(columns), ":"), function(parts) {
    stopifnot(parts %in% names(known))
    paste(known[parts], collapse = ":")
  }, "")
}

without_random_terms <- function(formula) gsub(" \\+ \\([^()]*\\|[^()]*\\)", "", formula)

# Enough for a test to rebuild the design without a formula parser.
describe_design <- function(case) {
  data <- DATA[[case$dataset]]
  parts <- list(
    location = without_random_terms(case$formula),
    scale = argument(case, "scale", "~ 1"),
    nominal = argument(case, "nominal", "~ 1")
  )
  response <- all.vars(as.formula(case$formula))[1]
  design <- list(response = response, levels = I(levels(data[[response]])))
  for (part in names(parts)) {
    columns <- colnames(model.matrix(as.formula(parts[[part]]), data))[-1]
    design[[part]] <- I(patsy_names(columns, data))
    offset <- regmatches(parts[[part]], regexec("offset\\((\\w+)\\)", parts[[part]]))[[1]]
    if (length(offset)) design[[paste0(part, "_offset")]] <- offset[2]
  }
  design
}

# Always a JSON array, whatever its length.
numbers <- function(x) I(as.numeric(x))

# One case to a line, so that a change shows as a short diff.
write_reference <- function(name, sections, packages = "ordinal") {
  encode <- function(x) {
    jsonlite::toJSON(x, auto_unbox = TRUE, digits = I(17), na = "null", null = "null")
  }
  versions <- c(
    list(R = as.character(getRversion())),
    sapply(packages, function(p) as.character(packageVersion(p)), simplify = FALSE)
  )
  entries <- c(
    paste0('"versions": ', encode(versions)),
    paste0('"extra_columns": ', jsonlite::toJSON(EXTRA_COLUMNS, digits = NA)),
    vapply(names(sections), function(section) {
      lines <- vapply(sections[[section]], function(x) as.character(encode(x)), "")
      sprintf('"%s": [\n%s\n]', section, paste(lines, collapse = ",\n"))
    }, "")
  )
  path <- file.path("tests", "reference", paste0(name, ".json"))
  writeLines(c("{", paste(entries, collapse = ",\n"), "}"), path)
}
