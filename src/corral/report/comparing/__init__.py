"""Whether one group of seeds beats another."""
