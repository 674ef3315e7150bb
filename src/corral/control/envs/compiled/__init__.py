"""Envs that Numba compiles: the user's own, and twins of Gymnasium's."""
