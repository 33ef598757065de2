"""The lowest layer of the code that runs in a worker. It builds on torch alone."""
