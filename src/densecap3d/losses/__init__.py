"""Training objectives and matching."""
