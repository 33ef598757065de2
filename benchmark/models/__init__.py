"""Whole models as cases, and their graphs without tensors."""
