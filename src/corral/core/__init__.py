"""Configs, recipes, errors and the registry. Nothing here imports torch."""
