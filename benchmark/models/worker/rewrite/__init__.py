"""The compiler passes of `opperf model --rewrite`. A *pass* here is one rewrite of a graph, not forward or backward."""
