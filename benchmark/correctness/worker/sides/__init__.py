"""The two sides of `verify`. A worker holds one of them, so a candidate never meets an answer."""
