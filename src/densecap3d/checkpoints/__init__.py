"""Checkpoints: their format, the published ones, and the networks that they rebuild, without Lightning."""
