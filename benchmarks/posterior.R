# Sample the thresholded normal model with JAGS, under the default priors of clmpy.bayes.
# Usage: Rscript posterior.R DATA.csv DRAWS.csv ITERATIONS SEED
# DATA.csv holds the rank y and the predictors. Prints the CPU seconds that the kept draws took.

suppressMessages(library(rjags))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
z <- scale(as.matrix(data[names(data) != "y"]))
K <- max(data$y)

code <- "model {
  for (i in 1:n) {
    mu[i] <- centre + inprod(slope, z[i, ])
    for (k in 1:(K - 1)) { below[i, k] <- pnorm(cut[k], mu[i], precision) }
    p[i, 1] <- below[i, 1]
    for (k in 2:(K - 1)) { p[i, k] <- max(0, below[i, k] - below[i, k - 1]) }
    p[i, K] <- 1 - below[i, K - 1]
    y[i] ~ dcat(p[i, ])
  }
  centre ~ dnorm((1 + K) / 2, 1 / K^2)
  for (j in 1:m) { slope[j] ~ dnorm(0, 1 / K^2) }
  sigma ~ dunif(K / 1000, 10 * K)
  precision <- 1 / sigma^2
  for (k in 2:(K - 2)) { cut[k] ~ dnorm(k + 0.5, 1 / 2^2) }
}"
model <- jags.model(
  textConnection(code),
  data = list(y = data$y, z = z, n = nrow(z), m = ncol(z), K = K,
              cut = c(1.5, rep(NA, K - 3), K - 0.5)),
  inits = list(sigma = 1, .RNG.name = "base::Mersenne-Twister", .RNG.seed = as.integer(arguments[4])),
  n.adapt = 200, quiet = TRUE
)
seconds <- system.time(
  kept <- jags.samples(model, c("centre", "slope", "sigma", "cut"), as.integer(arguments[3]),
                       progress.bar = "none")
)

draws <- function(name) t(matrix(kept[[name]], nrow = dim(kept[[name]])[1]))
slopes <- sweep(draws("slope"), 2, attr(z, "scaled:scale"), "/")
intercept <- draws("centre") - slopes %*% attr(z, "scaled:center")
inner <- draws("cut")[, 2:(K - 2)]
write.csv(cbind(intercept, slopes, draws("sigma"), inner), arguments[2], row.names = FALSE)
cat(seconds[["user.self"]] + seconds[["sys.self"]], "\n")
