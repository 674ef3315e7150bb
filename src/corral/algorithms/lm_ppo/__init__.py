"""Proximal Policy Optimization for language models."""
