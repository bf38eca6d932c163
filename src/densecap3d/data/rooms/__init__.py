"""Generated rooms and their captions."""
