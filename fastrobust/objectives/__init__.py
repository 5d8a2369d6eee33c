"""Training losses. Each is a callable `(model, x, y) -> loss`, and they add and scale."""
