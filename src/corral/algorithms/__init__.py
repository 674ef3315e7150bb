"""A folder an algorithm: its config, the algorithm itself and, if it has one, its fused kernel."""
