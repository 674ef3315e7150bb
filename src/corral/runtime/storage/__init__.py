"""What a run keeps on disk, and loading it again."""
