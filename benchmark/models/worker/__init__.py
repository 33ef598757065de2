"""Whole models: loading, capturing, cutting and rewriting them. Runs in workers."""
