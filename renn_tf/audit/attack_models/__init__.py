"""The networks, regressions and solvers that the attacks share."""
