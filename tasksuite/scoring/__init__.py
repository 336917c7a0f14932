"""Per-episode scores, result rows and their statistics."""
