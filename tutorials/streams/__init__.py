"""Lessons on asynchronous execution."""
