"""Learners that find a program consistent with the support set, and predict by running it."""
