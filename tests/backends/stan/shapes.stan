// A parameter of each shape that an init file can hold. No two elements have the same mean, so a
// draw that is read back in the wrong order shows.
data {
  vector[4] counts;
}
transformed data {
  // Depends on the seed, which therefore must not change between segments.
  real shift = normal_rng(0, 1);
  matrix[2, 3] centre = [[1, 2, 3], [4, 5, 6]];
  array[4] vector[3] y = {[1, 0.8, -1]', [-1, -0.5, 0.2]', [0.3, 1, -0.4]', [-0.7, -1, 1.1]'};
}
parameters {
  simplex[4] share;
  corr_matrix[3] Omega;
  cholesky_factor_corr[3] L;
  matrix[2, 3] M;
  array[2] tuple(real<lower=0>, vector[2]) pair;
  complex z;
}
model {
  share ~ dirichlet(counts + 1);
  Omega ~ lkj_corr(4);
  y ~ multi_normal(zeros_vector(3), Omega);
  L ~ lkj_corr_cholesky(4);
  to_vector(M) ~ normal(to_vector(centre) + shift, [0.01, 0.1, 1, 1, 10, 100]);
  for (i in 1:2) {
    pair[i].1 ~ lognormal(i, 0.3);
    pair[i].2 ~ normal([10 * i, -10 * i], 1);
  }
  get_real(z) ~ normal(7, 1);
  get_imag(z) ~ normal(-7, 1);
}
generated quantities {
  real seen_shift = shift;
  real noise = uniform_rng(0, 1);
}
