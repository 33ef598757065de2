"""The statuses, verdicts and flags that rows carry, each with its one explanation."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Self


class Term(StrEnum):
    """A word in a result. It equals its text, which is what files hold."""

    meaning: str

    def __new__(cls, word: str, meaning: str = "") -> Self:
        term = str.__new__(cls, word)
        term._value_, term.meaning = word, meaning
        return term

    __repr__ = str.__repr__


class Status(Term):
    OK = "ok", "it was measured"
    SKIPPED = "skipped", "it cannot run here, through no fault of its own"
    ERROR = "error", "it raised an exception"
    TIMEOUT = "timeout", "it was not done in time"
    CRASHED = "crashed", "it ended its process"
    MISMATCH = "mismatch", "its answer is wrong"
    ABSENT = "absent", "one side of a comparison has no such case or pass"
    UNREACHED = "unreached", "the budget ran out, or the run was interrupted, before its turn"
    WITHHELD = "withheld", "in a comparison of saved runs: other work had spoilt its time"


class Verdict(Term):
    """In the order in which a reader wants them."""

    MISMATCH = "mismatch", "the outputs differ"
    FAILED = "failed", "B fails"
    SLOWER = "slower", "B takes longer by more than the threshold, and the interval excludes no change"
    MISSING = "missing", "only A has a time"
    MACHINE = "machine", "in a history: the machine changed, or its speed"
    FASTER = "faster", "A takes longer by more than the threshold, and the interval excludes no change"
    NEW = "new", "only B has a time"
    UNSURE = "unsure", "the evidence allows both a change and none"
    SAME = "same", "the whole interval lies within the threshold"


class CheckVerdict(Term):
    """Of one of `verify`'s checks."""

    FAIL = "fail", "the candidate is wrong"
    PASS = "pass", "the check found nothing"
    SKIPPED = "skipped", "the check could not tell, or was not wanted"


class DoctorVerdict(Term):
    """Of one of `doctor`'s checks."""

    FAIL = "fail", "a known answer came out wrong"
    WARN = "warn", "measuring works, and would work better after a change"
    PASS = "pass", "all is well"
    SKIPPED = "skipped", "it could not be tried here"


class RevisionVerdict(Term):
    """Of a revision in `bisect`."""

    BAD = "bad", "it is more like the bad end"
    SKIPPED = "skipped", "it could not be built or run"
    GOOD = "good", "it is more like the good end"


class CheckName(Term):
    """In the order in which `verify` makes them."""

    OUTPUTS = "outputs", "their number, types, dtypes, shapes and devices"
    PRECISION = "precision", "the given inputs, against float64"
    MUTATION = "mutation", "it writes to inputs, weights and buffers as the reference does"
    ALIASING = "aliasing", "an output shares memory only where the reference's does"
    REUSE = "reuse", "a later call leaves an output alone"
    FINISHED = "finished", "no work is left on another thread or stream"
    MEMORY = "memory", "it reads no uninitialised memory"
    STATE = "state", "it follows new values in the same memory"
    REPEATS = "repeats", "it is still right after many calls"
    VALUES = "values", "other distributions and scales, zeros and ties"
    SPECIAL = "special", "infinities, NaN, and integers with a special meaning"
    SHAPES = "shapes", "odd, larger, single and empty sizes, broadcasting, and hard values in those"
    LAYOUTS = "layouts", "strides and offsets"
    DTYPES = "dtypes", "the further dtypes of --dtype"
    WEIGHTS = "weights", "other weights than the initial ones, also between calls"
    EVAL = "eval", "its modules in eval mode"
    GRADIENTS = "gradients", "all trials again, with gradients on and through backward"
    OFFSETS = "offsets", "Triton kernels reach elements beyond 2^31"
    RANDOM = "random", "random outputs have the reference's distribution"
    PATCHES = "patches", "it has replaced no clock or function of torch, and left no setting changed"
    STRENGTH = "strength", "the problem can tell a wrong answer from a right one"
    COVERAGE = "coverage", "it has answered most trials"
    SPEED = "speed", "its time over the reference's, once all else has passed"


class SuggestionKind(Term):
    """Of `advise`'s suggestions."""

    SPELLING = "spelling", "other operators with the same result"
    LOOP = "loop", "one call on the whole tensor, for a loop over its parts"
    STRIDES = "strides", "a contiguous copy first"
    MEMORY_FORMAT = "memory format", "channels_last"
    DTYPE = "dtype", "another dtype, and back"
    PADDING = "padding", "an awkward size is padded, and the result cut"
    AXIS = "axis", "the axis that is worked on lies elsewhere in memory"
    THREADS = "threads", "fewer threads"
    DENORMALS = "denormals", "denormal numbers count as zero"
    LIBRARY = "library", "torch's own kernels in the place of oneDNN's"
    ALLOCATOR = "allocator", "a setting of the allocator, or another allocator, that avoids page faults"
    IN_PLACE = "in place", "a tensor is overwritten, where a new one was allocated"
    OUT = "out", "the result goes into a tensor that is allocated once"
    NATIVE = "native", "one of opperf's kernels"
    COMPILER = "compiler", "torch.compile"
    INFERENCE_MODE = "inference mode", "in the place of no_grad"
    FOLDING = "folding", "each BatchNorm is folded into the weights before it"
    AUTOCAST = "autocast", "products in bfloat16"
    COMBINED = "combined", "the chosen changes together, in the whole model"


class Flag(Term):
    ALLOCATOR = (
        "allocator",
        "it allocates 32 MB or more at once, so an ordinary program adds page faults that this time leaves out",
    )
    PAGE_FAULTS = "page-faults", "page faults are a notable part of this time; opperf advise measures the fixes"
    HEAP_STATES = (
        "heap-states",
        "a program takes no page faults here if glibc reuses the call's memory, and many if glibc returns it to the"
        " kernel; which it does depends on what the program allocated before",
    )
    FRESH_VALUES = "fresh-values", "it is quicker on values that it has just seen, so it was timed on changing ones"
    IN_STEP = "in-step", "it was timed as its model meets it: with its own weights, between the file's other calls"
    SLOW_SPELL = "slow-spell", "the machine stayed below its full speed, so the call may be quicker than this"
    BUSY = "busy", "other work kept its threads waiting for a core; what that spoilt is left out, or withheld"
    FEWER_THREADS = "fewer-threads", "other work held some of the cores, so it ran on fewer threads than usual"
    NOISY = "noisy", "its best time is uncertain by over a quarter; give it more --budget, or compare with ab"
    UNEVEN = (
        "uneven",
        "some of its calls cost much more than the others; mean_us has them averaged in, and p50_us is the usual call",
    )
    NOT_FINITE = (
        "not-finite",
        "an output or gradient holds NaN or infinity, which can change the speed; set values=(low, high)",
    )
    UNPROFILED = "unprofiled", "the profiler failed on it or took too long, so op time and memory are missing"
    UNCOUNTED = "uncounted", "its instructions could not be counted; why_uncounted in the JSON has the cause"
    TF32 = "tf32", "its float32 products may be rounded to TF32, and its checks allow for that; see --torch tf32=off"
    THROTTLED = "throttled", "the GPU ran at a lowered clock in nearly all of its rounds, so the time is too long"
    SHARED_GPU = "shared-gpu", "another process was using the GPU, which can lengthen any time"
    TIMES_DISAGREE = (
        "times-disagree",
        "the kernels' time and the elapsed time give different verdicts, and the less favourable one counts",
    )
    SLOW_ON_DEVICE = (
        "slow-on-device",
        "it takes several times as long as on the CPU, beyond the device's cost of a call",
    )
    FALLBACK = "cpu-fallback", "an operator copies its inputs to the CPU and runs there"
    BY_GRAPH = (
        "by-graph",
        "the profiler misses kernels here, so their time is from a replayed graph, with the gaps between them",
    )
    BY_EVENTS = "by-events", "the profiler misses kernels here, so their time is from the device's events, to a few µs"
    THREADS_CHANGED = "threads-changed", "the call changed torch's number of threads"
    RECOMPILE = "recompile", "it compiled again during the timing, and the time includes that; try the option +dynamic"
    GRAPH_BREAK = (
        "graph-break",
        "torch.compile split the call and runs a part eagerly; torch._dynamo.explain tells where",
    )
    EAGER_FALLBACK = "eager-fallback", "torch.compile captured nothing, so this is eager's time plus the wrapper's"
    NO_KERNEL = "no-kernel", "Inductor generated no kernel of its own: it calls the library's, as eager does"
    PER_SHAPE = "per-shape", "one exported program does not fit all the shapes, so each has its own"
    NO_FLOAT64 = "no-float64", "the call cannot be repeated in float64, so its error is against eager"
    UNCHECKED = "unchecked", "the pass gives nothing to compare with float64, or there was too little memory for that"
    FROM_PYTHON = "from-python", "it was given as Python objects, so no command reproduces it"
    IN_PROCESS = "in-process", "it was timed briefly in the caller's own process, in whichever state that was"
    OTHER_INPUTS = "other-inputs", "the sides have unlike inputs, so their outputs were not compared"
    SHAPES_ONLY = "shapes-only", "the answers are random or uninitialised, so only shapes and dtypes were compared"
    MAKES_INPUTS = (
        "makes-inputs",
        "drawing its random inputs is in the time; write T([64, 64]) in their place, or name them with --let",
    )
    UNCONVERTED = (
        "unconverted",
        "no input or output has the run's dtype and device; only arguments follow those, not what a function holds",
    )
    KEEPS_ANSWERS = (
        "keeps-answers",
        "it is quick only on values that it has just seen, so its time in a loop is not what a call costs",
    )
    BEYOND_LIMIT = "beyond-limit", "this machine cannot move the call's bytes in so short a time"
    SHRUNK = "shrunk", "the problem did not fit, so it was checked and timed at smaller sizes; --set chooses them"
    WEAK = "too-weak", "an error of 1%, or a constant, could pass on this problem, so a pass says little"
    NO_BACKWARD = "no-backward", "the candidate lacks some gradients, so none were checked; it is for inference only"
    OTHER_CONDITIONS = (
        "other-conditions",
        "the results timed it under other conditions, so its ratio is left out of the means",
    )
    RAW = (
        "raw",
        "not matched by the reference workload, as the machines or Pythons differ or a file lacks it",
    )
    SCALED = (
        "scaled",
        "the machine never ran equally fast in both runs, so the ratio is an estimate and its interval is wide",
    )


class Agreement(StrEnum):
    """How two right answers agree."""

    VALUES = auto()
    ROUNDED = auto()  # in their values, in whichever dtype
    MAGNITUDES = auto()
    SHAPE = auto()


FAILURES = (Status.ERROR, Status.TIMEOUT, Status.CRASHED, Status.MISMATCH)
REGRESSIONS = (Verdict.SLOWER, Verdict.MISMATCH, Verdict.FAILED, Verdict.MISSING)
CHANGES = (Verdict.SLOWER, Verdict.FASTER)
