"""Importing this loads the parts of torch that capture and save a graph, so that forked workers can inherit them."""

from benchmark.base.worker.torch_private import dynamo, export_package, export_trace  # noqa: F401
