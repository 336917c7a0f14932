"""Infrastructure that depends on no other part of the library."""
