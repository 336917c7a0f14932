"""Metric learners, which classify a query by comparing it with the support set in a learned embedding space."""
