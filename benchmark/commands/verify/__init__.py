"""`verify`: whether a candidate gives the reference's answers, and then whether it is faster."""
