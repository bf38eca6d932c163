"""Tokenisers and the vocabulary."""
