"""The versions that saved results carry."""

VERSION = "0.2.0"
FORMAT = 1
# Slices can be matched by their reference times only while this number is equal.
REFERENCE_VERSION = 1
