"""Reinforcement learning: Gymnasium environments as episodes, and the validation of users' environments."""
