"""Singular triplets of any pair of products. Knows nothing of solvers."""
