"""Figures and the offline page."""
