"""Measures accuracy under attack."""
