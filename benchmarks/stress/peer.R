# Fits each JSON line of standard input with ordinal, and appends a line of results to a file.
# Usage: Rscript peer.R REPLIES.jsonl

suppressPackageStartupMessages(library(ordinal))
SECONDS_PER_FIT <- 10

fit_one <- function(job) {
  frame <- as.data.frame(job$data, stringsAsFactors = TRUE)
  frame$y <- factor(frame$y, ordered = TRUE)
  mixed <- !is.null(job$options$nAGQ)
  arguments <- c(
    list(as.formula(job$formula), data = frame, weights = quote(w)),
    lapply(job$sides, as.formula), job$options
  )
  setTimeLimit(elapsed = SECONDS_PER_FIT)
  on.exit(setTimeLimit())
  fit <- do.call(if (mixed) "clmm" else "clm", arguments)
  errors <- tryCatch(sqrt(diag(vcov(fit))), error = function(e) NA)
  stopped <- if (mixed) fit$optRes$convergence != 0 else any(fit$convergence$code < 0)
  reply <- list(converged = !stopped && all(is.finite(errors)), params = I(unname(coef(fit))))
  if (mixed) {
    # clmm leaves aliased columns out; put NA in their places.
    columns <- colnames(model.matrix(as.formula(job$fixed), frame))[-1]
    reply$params <- I(unname(c(fit$alpha, coef(fit)[columns])))
    reply$covariances <- unname(lapply(VarCorr(fit), function(block) I(as.vector(block))))
  }
  reply
}

for (line in readLines(file("stdin"), warn = FALSE)) {
  capture.output(reply <- tryCatch(
    suppressMessages(suppressWarnings(fit_one(jsonlite::fromJSON(line)))),
    error = function(e) list(error = conditionMessage(e))
  ))
  text <- jsonlite::toJSON(reply, auto_unbox = TRUE, digits = I(17), na = "null")
  cat(text, "\n", sep = "", file = commandArgs(trailingOnly = TRUE), append = TRUE)
}
