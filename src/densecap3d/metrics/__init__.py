"""Caption and detection scores."""
