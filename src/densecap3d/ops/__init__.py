"""Point and box operations."""
