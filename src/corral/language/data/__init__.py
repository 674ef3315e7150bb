"""Prompts: their format, their tokens and their order."""
