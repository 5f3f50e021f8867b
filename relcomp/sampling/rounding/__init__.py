"""Balanced rounding: randomized rounding that preserves linear constraints on the cells.

`constraint_groups` represents the constraints, and `balanced_rounding` runs these phases in order.

| Phase | Effect |
|---|---|
| `pair_exchanges`, `cube_method` | Round most cells without bias, and change no sum. |
| `controlled_rounding` | Rounds the rest without bias, preserving two laminar families of sums. |
| `local_search` | Corrects the remaining violations, at a small bias. It uses `lattice_sieve`. |
| `milp_repair` | Solves an integer program if a required constraint is still violated. |
"""
