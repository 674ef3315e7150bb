"""From a saved Stable-Baselines3 model to a run, without that library, and running no code in a file."""
