# R's side of width.py: prints each job's median seconds, or 0 if it fails.
# Usage: Rscript width.R DATA.csv JOBS.json SECONDS

suppressPackageStartupMessages(library(ordinal))
arguments <- commandArgs(trailingOnly = TRUE)
frame <- data.table::fread(arguments[1], stringsAsFactors = TRUE, data.table = FALSE)
frame$y <- factor(frame$y, ordered = TRUE)
new <- frame[names(frame) != "y"]

seconds <- function(expression) {
  start <- Sys.time()
  eval(expression, globalenv())
  as.numeric(Sys.time()) - as.numeric(start)
}

time_job <- function(job) {
  options <- job$options
  for (side in intersect(names(options), c("scale", "nominal"))) {
    options[[side]] <- as.formula(options[[side]], env = globalenv())
  }
  if (!is.null(options$weights)) options$weights <- as.name(options$weights)
  if (identical(options$link, "aranda-ordaz")) options$link <- "Aranda-Ordaz"
  formula <- as.formula(job$formula, env = globalenv())
  timed <- call("<-", quote(fit), as.call(c(as.name(job$model), formula, data = quote(frame), options)))
  if (job$task != "fit") {
    seconds(timed)
    timed <- str2lang(job$task)
  }
  times <- seconds(timed)
  while (sum(times) < as.numeric(arguments[3]) || (length(times) < 2 && times[1] < 2)) times <- c(times, seconds(timed))
  if (length(times) > 1) median(times[-1]) else times
}

results <- lapply(jsonlite::fromJSON(arguments[2], simplifyVector = FALSE), function(job) {
  tryCatch(suppressMessages(suppressWarnings(time_job(job))), error = function(e) 0)
})
cat(jsonlite::toJSON(results, auto_unbox = TRUE, digits = NA))
