"""Regression tests of learning, speed and memory. They train only in subprocesses."""
