"""The replay buffer, for one agent or a team."""
