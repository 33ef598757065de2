"""What builds on torch alone."""
