"""One HTML file from stored runs and results. It reads files, and imports nothing that they name."""
