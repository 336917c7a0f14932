"""Prediction and generation on a user's own examples."""
