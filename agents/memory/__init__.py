"""Learners that read the evidence as a sequence of tokens, and adapt in their memory."""
