"""One training loop, with its callbacks."""
