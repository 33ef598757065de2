"""What `range` and `minimize` share."""
