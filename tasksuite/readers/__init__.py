"""Parsers of users' table and image files."""
