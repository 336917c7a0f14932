"""Neural processes and related learners, which pool the support set by its mean or by attention."""
