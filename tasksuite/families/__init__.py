"""Task families that need no simulator."""
