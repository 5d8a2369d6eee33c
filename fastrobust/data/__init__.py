"""Reading and augmenting data."""
