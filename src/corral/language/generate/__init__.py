"""Where completions come from: the model that trains, or a vLLM server."""
