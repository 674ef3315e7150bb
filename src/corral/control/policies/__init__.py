"""Policies, which act and load without their algorithm."""
