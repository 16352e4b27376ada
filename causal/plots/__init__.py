"""Figures and pages. Only this package knows matplotlib, and it is imported on first use."""
