"""Sampling of episodes from pools of items."""
