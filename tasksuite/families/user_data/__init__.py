"""Users' image directories, tables and in-memory data as families."""
