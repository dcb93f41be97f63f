"""Lessons: each is a page and a script."""
