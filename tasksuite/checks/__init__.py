"""Conformance checks of families and learners, which `tasksuite check` runs."""
