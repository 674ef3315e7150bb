"""Gymnasium and PettingZoo envs, here or in workers, behind one interface."""
