"""The solver of every fit: minimum-divergence weights under linear constraints.

It solves the dual problem, whose unknowns are one log multiplier per target.

| Module | Job |
|---|---|
| `dual_state` | The interface of a solver strategy, which holds the log multipliers. |
| `margin_state`, `control_state` | The strategies for margins alone, and for general constraints. |
| `iteration` | The main loop: proportional fitting sweeps, Newton steps and convergence tests. |
| `newton`, `conjugate_gradients`, `hessian` | Newton's method and its two linear solvers. |
| `cluster_products` | Each cluster's contribution to the Hessian. |
| `raking_start` | Starting multipliers for raking records. |
| `quasi_newton` | Steps for a batch of replicates, with the main weights' Hessian. |
| `strata` | The independent subproblems, which converge separately. |
| `infeasibility` | Minimal infeasible subsets of the hard targets. |
| `fit_network` | The interface through which the solver reads the rows. |
| `array_network`, `sql_network` | Its implementations for a distribution. |
| `record_weights`, `distance_functions` | Its implementation for survey records. |
"""
