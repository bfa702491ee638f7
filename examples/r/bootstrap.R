# Bootstraps a regression's slope for the given number of resamples.
resamples <- as.integer(commandArgs(trailingOnly = TRUE)[1])
set.seed(1)

slopes <- numeric(resamples)
for (i in seq_len(resamples)) {
  rows <- sample(nrow(mtcars), replace = TRUE)
  slopes[i] <- coef(lm(mpg ~ wt + hp, data = mtcars[rows, ]))[["wt"]]
  if (i %% 1000 == 0) cat(sprintf("%d resamples: mean slope %.12f\n", i, mean(slopes[1:i])))
}
interval <- quantile(slopes, c(0.025, 0.975))
cat(sprintf("95%% interval: %.12f to %.12f\n", interval[1], interval[2]))
