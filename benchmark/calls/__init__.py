"""The call language: one line of PyTorch, with `T(...)` for its inputs, that says what to measure.

`parser` and `reader` turn the text into the `Call` tree of `tree`, whose canonical text is a row's label. `cases`
expands sweeps and rotations, and `case_files` reads files of calls. None of these imports torch. The modules in
`worker/` look up the operators, build the inputs and compile the timed loop.
"""
