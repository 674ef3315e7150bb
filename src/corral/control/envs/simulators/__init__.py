"""Simulators that step a whole batch of envs by themselves: Atari and ManiSkill."""
