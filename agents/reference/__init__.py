"""Reference learners: trivial baselines, performance ceilings and classical algorithms."""
