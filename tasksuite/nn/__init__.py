"""Operations on tensors and modules that know nothing of families or learners."""
