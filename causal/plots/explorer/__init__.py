"""The circuit explorer: one script, shown as a file that holds its own data or as a widget."""

from causal.plots.explorer.page import Page

__all__ = ["Page"]
