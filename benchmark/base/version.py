"""The versions that saved results carry."""

VERSION = "0.2.0"
FORMAT = 1  # of a result's JSON; a file with a higher number is refused
# Slices can be matched by their reference times only while this number is equal.
REFERENCE_VERSION = 1
