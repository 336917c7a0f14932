"""Studies: train and evaluate several learners on several families, and write a report.

A study passes through these modules:

1. `study_file` and `definition` parse it into a `Study`.
2. `entries`, `benchmarks` and `planner` validate it and expand it into jobs.
3. `schedule` runs the jobs, and `executor` writes their runs and scores to a `StudyStore`.
4. `cell_results` aggregates the scores, and `report` renders them as CSV files, tables, figures and HTML.

`run` holds the entry points, which call these steps in order.
"""
