"""Searching for an algorithm's settings, with Optuna."""
