"""Baselines without meta-learning: pretraining, training from scratch and a fixed distance."""
