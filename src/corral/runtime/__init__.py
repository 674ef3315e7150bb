"""What every run needs: its folder, checkpoints, metrics, signals and progress."""
