"""Completions of many turns: tools, environments, and the chat that holds them together."""
