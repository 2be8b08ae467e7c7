# The process that times one R peer on one workload; timing.py drives it.
# Usage: Rscript worker.R JOB.json

job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE))
link <- if (is.null(job$options$link)) "logit" else job$options$link

ordinal_peer <- function(name, converged) {
  arguments <- job$options
  sides <- intersect(names(arguments), c("scale", "nominal"))
  arguments[sides] <- lapply(arguments[sides], as.formula, env = globalenv())
  list(package = "ordinal", name = name, arguments = arguments, converged = converged)
}

peer <- switch(job$peer,
  "ordinal::clm" = ordinal_peer("clm", function(fit) all(fit$convergence$code >= 0)),
  "ordinal::clmm" = ordinal_peer("clmm", function(fit) fit$optRes$convergence == 0),
  "marginaleffects" = ordinal_peer("clm", function(fit) all(fit$convergence$code >= 0)),
  "rms::orm" = list(
    package = "rms", name = "orm",
    arguments = list(family = if (link == "logit") "logistic" else link),
    converged = function(fit) !isTRUE(fit$fail)
  ),
  "survey::svyolr" = list(
    package = "survey", name = "svyolr", converged = function(fit) fit$convergence == 0,
    # Its deviance is at weights with a mean of one, as is clmpy's pseudo-likelihood.
    loglik = function(fit) -fit$deviance / 2
  ),
  "glmmTMB binomial (stand-in)" = list(
    package = "glmmTMB", name = "glmmTMB",
    arguments = list(
      family = binomial(link),
      control = bquote(glmmTMBControl(parallel = .(job$cores)))
    ),
    converged = function(fit) fit$fit$convergence == 0 && fit$sdr$pdHess
  )
)

load_peer_and_data <- function() {
  suppressPackageStartupMessages(library(peer$package, character.only = TRUE))
  loaded <- data.table::fread(job$csv, stringsAsFactors = TRUE, data.table = FALSE)
  loaded$y <- factor(loaded$y, ordered = TRUE)
  if (peer$package == "glmmTMB") {
    loaded$y <- as.integer(as.integer(loaded$y) > nlevels(loaded$y) / 2)
  }
  loaded
}

# Tasks such as drop1 evaluate the fit's call again, so it names `frame`, a global.
fit_call <- as.call(c(
  as.name(peer$name), as.formula(job$formula), data = quote(frame), peer$arguments
))
if (!is.null(job$survey)) {
  columns <- lapply(job$survey, reformulate)
  fit_call$data <- NULL
  fit_call$design <- bquote(svydesign(
    .(columns$cluster), strata = .(columns$strata), weights = .(columns$weights), data = frame,
    nest = TRUE
  ))
}
loglik <- if (is.null(peer$loglik)) logLik else peer$loglik
task <- if (!is.null(job$task)) str2lang(job$task)

time_once <- function(loaded) {
  assign("frame", list2DF(lapply(loaded, function(x) x[seq_along(x)])), globalenv())
  start <- Sys.time()
  fit <- eval(fit_call, globalenv())
  vcov(fit)
  if (!is.null(task)) {
    start <- Sys.time()
    eval(task)
  }
  seconds <- as.numeric(Sys.time()) - as.numeric(start)
  list(seconds = seconds, loglik = as.numeric(loglik(fit)), converged = peer$converged(fit))
}

# Loaded at first use, so that a missing package is reported like any other error.
delayedAssign("loaded", load_peer_and_data())
requests <- file("stdin", "r")
while (length(readLines(requests, 1))) {
  reply <- tryCatch(time_once(loaded), error = function(e) list(unable = conditionMessage(e)))
  cat("reply: ", jsonlite::toJSON(reply, auto_unbox = TRUE, digits = NA, na = "null"), "\n", sep = "")
  flush(stdout())
}
