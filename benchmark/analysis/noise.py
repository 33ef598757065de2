"""The constants of the noise model: how a shared machine disturbs timings, and how far two runs differ.

The model has three kinds of disturbance:

- A core runs slowly for a while, because its clock has dropped or its other hardware thread is busy. A fixed piece of
  Python, the *reference workload*, is timed beside every slice to show that. Such a time is a *slow period*.
- Other work takes the core away. The kernel's count of the time that threads waited for a core shows that.
- Code and data lie elsewhere in memory in each process and each run. Nothing shows that, so intervals allow for it.

A *spread* is the logarithm of a factor, so 0.06 is about 6%. `studies/repeatability.py` and `studies/verdicts.py` check
that the intervals built from these constants hold as often as they claim.
"""

# The speed of a core, as the reference workload shows it

# A reference time within this spread of the machine's best shows a core at full speed. A core whose other hardware
# thread is busy is about 0.4 off.
FULL_SPEED_SPREAD = 0.14
# Beyond this factor of the best reference time, a core is shared. A lower clock alone does not explain so much.
SHARED_CORE_FACTOR = 1.25
# This percentile of a run's reference times counts as its full speed. The very least may be a passing turbo boost.
FULL_SPEED_PERCENTILE = 2
# The usual clock is the one that this percentage of readings reach. The low end of a clock's range is the steady one.
USUAL_CLOCK_PERCENTILE = 80
# An operator is slowed by at most this multiple of the reference workload's slowdown.
MOST_SLOWDOWN_FELT = 1.5
# The reference workload's best time drifts by this spread between runs, which BETWEEN_RUNS_BY_CALL_US allows for.
REFERENCE_DRIFT = 0.04
# A machine is calm if this share of a run's slices met a core at full speed.
CALM_SHARE = 0.6
# A run needs this many slices before that share says anything.
LEAST_SLICES_FOR_CALM = 300

# Other work

# A timing is disturbed if its threads waited for a core for this share of the time.
CONTENDED = 0.2
# A pass is flagged `busy` if more than this share of its rounds or visits are disturbed. A few are on any machine.
BUSY_SHARE = 0.25
# Beside other work, a round of this many times the fastest counts as disturbed. A core's two speeds explain less.
DISTURBED_ROUND_FACTOR = 2
# A call that is shorter than this mostly runs unbroken beside other work, since a scheduler's time slice is longer.
UNBROKEN_CALL_US = 1000

# The interval of a best time

# In a slice shorter than this, the clock's own jitter could pass for a best time.
SHORTEST_SLICE_US = 30
# A slice on an accelerator lasts this many times as long as the wait that ends it, whose cost is known only roughly.
WAITS_IN_A_SLICE = 10
# Two runs differ by this spread 19 times in 20 even where each run's processes agree, by the length of a call. A longer
# call touches more code and data, and so feels more of where they lie in memory.
BETWEEN_RUNS_BY_CALL_US = {5: 0.06, 50: 0.10}
# Those spreads hold for a machine whose next best processes usually lie this far behind the best one.
NOISY_GAP = 0.05
# On a quieter machine they shrink in proportion, but not below this factor.
LEAST_NOISE_FACTOR = 0.65
# Fewer passes than this could show small gaps by chance.
LEAST_PASSES_FOR_GAPS = 20
# The least factor on those spreads, by the share of a run at full speed. Where that speed is rare, the fast moments
# are not quite undisturbed either, and all processes are off together, which no gap between them shows.
NOISE_FACTOR_BY_CALM_SHARE = {0.1: 1.5, CALM_SHARE: LEAST_NOISE_FACTOR}
# With fewer processes than this, a pass has less chance of a good place in memory and of a quiet moment.
USUAL_PROCESSES = 4
# A call that moves more than this does not fit a core's own cache, and streams through the shared one.
STREAMING_BYTES = 2**19
# Its gap counts this many times, because neighbours in the shared cache change more between runs than within one.
STREAMING_GAP_FACTOR = 2
# The kernel's time for page faults differs by this spread between processes, and the reference workload cannot see it.
PAGE_FAULT_SPREAD = 0.2

# The ratio of two runs

# The intervals rest on thousands of passes, not on one pass's few processes, so they have many degrees of freedom.
DEGREES_OF_FREEDOM = 60
# With the clock taken out, this share of two runs' joined intervals holds their ratio 19 times in 20. That needs one
# thread, since nothing tells the speed of another thread's core.
SHARE_AT_EQUAL_CLOCKS = 0.8
# The rare misses are then as far off as ever, which makes the tails heavier.
DEGREES_OF_FREEDOM_AT_EQUAL_CLOCKS = 15
# Release 0.1 took the fastest 40 µs of a pass as its best time, which lies up to this far below the lowest mean.
QUICKEST_SLICE_BIAS = 0.05

# The ratio of two runs that have no best times

# Slices are compared only if their reference times lie within this spread.
EQUALLY_FAST = 0.12
# The standard deviation between runs. Their processes share a memory layout and a few seconds of the machine's load, so
# two runs differ by more than their rounds do.
BETWEEN_MATCHED_RUNS = 0.03
# The same where the reference workload cannot tell how slow the machine is: in a slow period, or for a streaming call.
BETWEEN_UNSURE_RUNS = 0.09
# The same without any reference times.
BETWEEN_UNMATCHED_RUNS = 0.05
# The same for one profiler's trace, by its clock. These are estimates: a GPU's clock varies by a few percent, and a
# trace has no reference times to tell how fast the host was.
BETWEEN_TRACES = {"cpu": 0.10, "device": 0.02}
# A trace does not show page faults, which the same code takes in one process and not in the next. They add at most
# about this much for each byte that a call moves, which is 2 µs for a page of 4 kB.
MOST_PAGE_FAULT_US_A_BYTE = 0.0005
# Where the bytes are unknown, they are taken to multiply a call's time by at most this, as they do a plain copy's.
MOST_PAGE_FAULT_FACTOR = 8
# Nor does a trace show a core whose other hardware thread was busy. That slows all operators, by up to this spread.
MOST_TRACED_SLOWDOWN = 0.5

# Sides in two interpreters

# The standard deviation of a ratio between pairs of interpreters, which lay their code out differently in memory.
BETWEEN_LAYOUTS = 0.015
# That prior counts as this many pairs, since a few measured pairs could agree by chance.
LAYOUT_PRIOR_PAIRS = 3

# A history of runs

# No series of times is taken to be steadier than this standard deviation.
LEAST_NOISE_OF_TIMES = 0.015
# The same for a series of instruction counts.
LEAST_NOISE_OF_COUNTS = 0.0004
# A run whose reference time exceeds those of the runs around it by this spread fell in a slow period.
SLOW_RUN_SPREAD = 0.1
