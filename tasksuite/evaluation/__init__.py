"""Evaluation of a run or a learner, and the export of its episodes."""
