"""A transformers model, for generating and for training."""
