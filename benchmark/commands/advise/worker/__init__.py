"""Finds other calls that give the same result, and makes models of them."""
