"""Construction of families, learners and models, and the persistence of training runs."""
