"""Compiled envs that stand in for Gymnasium's in training, written from their equations."""
