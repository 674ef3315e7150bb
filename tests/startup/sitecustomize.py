"""The tests start many Pythons. A fifth of each one's start and exit goes on collecting torch's objects."""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
