"""From RLlib's experiment files to recipes and a suite."""
