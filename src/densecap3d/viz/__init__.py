"""Figures and the offline page."""

from densecap3d.viz.page import notebook_html, write_page

__all__ = ["notebook_html", "write_page"]
