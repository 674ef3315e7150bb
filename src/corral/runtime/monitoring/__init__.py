"""What watches a run: its recorder, callbacks, progress and trackers."""
