"""What control algorithms share: envs, spaces, networks, policies, samplers and engines."""
