"""Turns profiler dumps into tables of operators, and a GPU trace into a diagnosis. It never imports torch.

A trace passes through these stages:

1. `reading` recognises the format, and `chrome_trace` or `live` collects the events into NumPy columns (`events`).
2. `graphs` adds the operators that were captured into the CUDA graphs which the trace replays.
3. `attribution` gives every host event and kernel to one operator and pass.
4. `totals` adds these up into a `Summary`, and `diagnosis` says why the device was idle and which calls are slow.

Text tables (`text_table`, `flat`) and MXNet's statistics (`mxnet`) have no timeline, and go straight to a `Summary`.
"""
