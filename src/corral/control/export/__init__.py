"""A policy as an ONNX file, and an episode as a video."""
