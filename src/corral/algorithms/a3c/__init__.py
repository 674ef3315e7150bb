"""Asynchronous Advantage Actor-Critic."""
