"""`verify`: whether a candidate is right, and then whether it is faster."""
