"""The call language: from text to a tree, and from that to cases."""
