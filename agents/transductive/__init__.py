"""Inference rules on fixed, L2-normalized features: four transductive ones, and their inductive baseline."""
