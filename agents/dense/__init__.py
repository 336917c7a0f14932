"""Learners for segmentation, which predict a label for every pixel."""
