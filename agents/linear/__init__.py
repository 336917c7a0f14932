"""Learners that fit a linear model to the support's features."""
