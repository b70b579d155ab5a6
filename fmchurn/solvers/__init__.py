"""The MCMC and SGD solvers of `fit_model`."""
