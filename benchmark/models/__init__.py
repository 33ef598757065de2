"""Whole models as cases, and summaries of their graphs that need no torch."""
