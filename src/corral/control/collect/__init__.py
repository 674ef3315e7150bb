"""Collectors, which step envs with a policy and return experience."""
