"""How calls are timed: the scheduler, its rounds and slices, and what is measured beside the time.

A time depends on the process, on where the tensors lie in memory, and on what else the machine is doing. So the calls
of a case are spread over several processes and moments, in these units:

    pass    forward or backward. Each is timed by itself.
    round   one set of worker processes, with fresh tensors. A case gets several, between those of other cases.
    slice   consecutive calls that are timed as a whole. A round holds several for each pass.
    visit   a short extra slice, taken while the core runs at full speed. Visits give the best time.

A `Job` says what to measure: one or more *sides*, each a case with its settings. A `Plan` says how. The result is a
`Measurement`. A case with several sets of arguments calls them one after another: that is a *rotation*, and each of its
calls is a *turn*.

Start reading at `schedule`, which hands out rounds, and `rounds`, which runs one. The code that makes the calls is in
`worker`, and `trust` decides afterwards which samples count.
"""
