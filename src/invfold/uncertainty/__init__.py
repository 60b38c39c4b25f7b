"""Manifolds of signals that fit the same data."""
