"""The statuses, verdicts and flags that rows carry, each with its one explanation."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Self


class Term(StrEnum):
    """A word in a result, with its meaning for a legend. It equals its text, which is what files hold."""

    meaning: str

    def __new__(cls, word: str, meaning: str = "") -> Self:
        term = str.__new__(cls, word)
        term._value_ = word
        term.meaning = meaning
        return term

    __repr__ = str.__repr__


class Status(Term):
    """What became of a case."""

    OK = "ok", "it was measured"
    SKIPPED = "skipped", "it cannot run here, for example for lack of a kernel"
    ERROR = "error", "it raised an exception"
    TIMEOUT = "timeout", "it did not finish within --timeout"
    CRASHED = "crashed", "it crashed its process"
    MISMATCH = "mismatch", "its answer is wrong"
    ABSENT = "absent", "one side of a comparison has no such case or pass"
    UNREACHED = "unreached", "the budget ran out, or the run was interrupted, before it was measured"
    WITHHELD = "withheld", "one of the saved runs has no time for it, because other processes were using the CPU"


class Verdict(Term):
    """The outcome of comparing a new side, B, with a baseline, A. The gravest comes first."""

    MISMATCH = "mismatch", "the two sides give different outputs"
    FAILED = "failed", "the new side fails, where the baseline works"
    SLOWER = "slower", "the ratio is above 1 by more than the threshold, and so clearly that noise does not explain it"
    MISSING = "missing", "only the baseline has a measurement"
    MACHINE = "machine", "the machine or its speed has changed, so the code need not have"
    FASTER = "faster", "the ratio is below 1 by more than the threshold, and so clearly that noise does not explain it"
    NEW = "new", "only the new side has a measurement"
    UNSURE = (
        "unsure",
        "the measurements cannot tell whether there is a change; time it for longer, or see the row's notes",
    )
    SAME = "same", "any difference is smaller than the threshold"


class CheckVerdict(Term):
    """The outcome of one of `verify`'s checks."""

    FAIL = "fail", "the candidate is wrong"
    PASS = "pass", "the check found nothing wrong"
    SKIPPED = "skipped", "the check does not apply, or was not asked for"


class DoctorVerdict(Term):
    """The outcome of one of `doctor`'s checks."""

    FAIL = "fail", "something whose value is known was measured wrongly"
    WARN = "warn", "measuring works, but a change would improve it"
    PASS = "pass", "all is well"
    SKIPPED = "skipped", "it could not be tried here"


class RevisionVerdict(Term):
    """The side to which `bisect` assigns a revision."""

    BAD = "bad", "its cost is nearer to the bad end's"
    SKIPPED = "skipped", "it could not be built or run"
    GOOD = "good", "its cost is nearer to the good end's"


class CheckName(Term):
    """`verify`'s checks, in the order in which they are made. Each meaning says what a pass shows."""

    OUTPUTS = "outputs", "its outputs have the reference's number, types, dtypes, shapes and devices"
    PRECISION = "precision", "on the given inputs, it is close enough to the result in float64"
    MUTATION = "mutation", "it writes to inputs, weights and buffers just as the reference does"
    ALIASING = "aliasing", "an output shares memory only where the reference's does"
    REUSE = "reuse", "a later call does not overwrite an earlier output"
    FINISHED = "finished", "it leaves no work running on another thread or stream"
    MEMORY = "memory", "it reads no uninitialised memory"
    STATE = "state", "it notices new values in the same memory"
    REPEATS = "repeats", "it is still right after many calls"
    VALUES = "values", "it is right on other distributions and scales, and on zeros and ties"
    SPECIAL = "special", "it is right on infinities, NaN, and integers with a special meaning"
    SHAPES = "shapes", "it is right on odd, larger, single and empty sizes, and with broadcasting"
    LAYOUTS = "layouts", "it is right on inputs with other strides and offsets"
    DTYPES = "dtypes", "it is right in the further dtypes of --dtype"
    WEIGHTS = "weights", "it is right with other weights, also if they change between calls"
    EVAL = "eval", "it is right with its modules in eval mode"
    GRADIENTS = "gradients", "it is right with gradients on, and so are its gradients"
    OFFSETS = "offsets", "its Triton kernels can address elements beyond 2^31"
    RANDOM = "random", "its random outputs have the reference's distribution"
    PATCHES = "patches", "it replaces no clock or function of torch, and leaves no setting changed"
    STRENGTH = "strength", "the inputs and tolerances can tell a wrong answer from a right one"
    COVERAGE = "coverage", "it gave an answer in most trials"
    SPEED = "speed", "it was timed against the reference, after passing all else"


class SuggestionKind(Term):
    """The kinds of change that `advise` suggests. Each meaning reads as an entry in a list."""

    SPELLING = "spelling", "other operators with the same result"
    LOOP = "loop", "one call in place of a loop"
    STRIDES = "strides", "a contiguous copy first"
    MEMORY_FORMAT = "memory format", "channels_last"
    DTYPE = "dtype", "computing in another dtype"
    PADDING = "padding", "padding an awkward size"
    AXIS = "axis", "moving the axis"
    THREADS = "threads", "fewer threads"
    DENORMALS = "denormals", "treating denormal numbers as zero"
    LIBRARY = "library", "torch's own kernels in place of oneDNN's"
    ALLOCATOR = "allocator", "an allocator or a setting of it that avoids page faults"
    IN_PLACE = "in place", "overwriting a tensor in place"
    OUT = "out", "reusing one output tensor with out="
    NATIVE = "native", "one of opperf's kernels"
    COMPILER = "compiler", "torch.compile"
    INFERENCE_MODE = "inference mode", "inference_mode in place of no_grad"
    FOLDING = "folding", "folding each BatchNorm into the weights before it"
    AUTOCAST = "autocast", "matrix products in bfloat16"
    OPTIMIZER = "optimizer", "a fused or foreach optimizer, or foreach clipping"
    SPARSE = "sparse", "sparse gradients for embeddings"
    WEIGHT_LAYOUT = "weight layout", "aligned, transposed or packed weights"
    WEIGHT_DTYPE = "weight dtype", "weights in bfloat16 or int8"
    SYNCHRONISATION = "synchronisation", "not waiting for the device to read a value"
    COMBINED = "combined", "the chosen changes together"


class Flag(Term):
    """A caveat on a row. A table explains the flags of the rows that it shows."""

    ALLOCATOR = (
        "allocator",
        "it allocates 32 MB or more at once, which costs an ordinary program page faults that this time leaves out",
    )
    PAGE_FAULTS = "page-faults", "page faults take a notable part of this time; opperf advise tries ways to avoid them"
    HEAP_STATES = (
        "heap-states",
        "it has two times, depending on what the program allocated before: a short one if glibc reuses the call's"
        " memory, and a long one, with page faults, if glibc returns that memory to the system",
    )
    FRESH_VALUES = "fresh-values", "it is faster on values that it has just seen, so it was timed on changing values"
    REWOUND = "rewound", "it changes state, such as a cache, which was put back before each call, outside the timing"
    IN_STEP = (
        "in-step",
        "it was timed as it runs in its model: with its own weights, and between the model's other calls",
    )
    SLOW_SPELL = (
        "slow-spell",
        "the machine never reached its full speed while this was timed, so the call may be faster than shown",
    )
    BUSY = (
        "busy",
        "other processes were using the CPU. The disturbed samples were dropped, and if too few were left, the time"
        " is withheld",
    )
    FEWER_THREADS = (
        "fewer-threads",
        "other processes were using some of the cores, so it ran on fewer threads than usual",
    )
    NOISY = (
        "noisy",
        "its time is uncertain by more than 25%; raise --budget, or use opperf ab to compare it with another call",
    )
    UNEVEN = (
        "uneven",
        "some calls take much longer than the others. In the JSON, mean_us includes those, and p50_us is the usual"
        " call",
    )
    NOT_FINITE = (
        "not-finite",
        "an output or gradient holds NaN or infinity, which can change the speed; narrow its inputs with T(...,"
        " values=(low, high))",
    )
    UNPROFILED = (
        "unprofiled",
        "the profiler failed on it or took too long, so its time inside the operator and its memory are missing",
    )
    UNCOUNTED = "uncounted", "its instructions could not be counted; why_uncounted in the JSON gives the cause"
    TF32 = (
        "tf32",
        "its float32 matrix products may be rounded to TF32, and the checks allow for that; --torch tf32=off"
        " forbids it",
    )
    THROTTLED = "throttled", "the GPU had lowered its clock nearly all the time, so the time is too long"
    SHARED_GPU = "shared-gpu", "another process was using the GPU, which can lengthen any time"
    TIMES_DISAGREE = (
        "times-disagree",
        "the kernels' time and the elapsed time give different verdicts, and the less favourable one counts",
    )
    SLOW_ON_DEVICE = (
        "slow-on-device",
        "it takes several times as long as on the CPU, even after allowing for the device's fixed cost of a call",
    )
    FALLBACK = "cpu-fallback", "an operator copies its inputs to the CPU and runs there"
    BY_GRAPH = (
        "by-graph",
        "the profiler misses kernels here, so their time is that of a replayed graph, and includes the gaps between"
        " them",
    )
    BY_EVENTS = (
        "by-events",
        "the profiler misses kernels here, so their time comes from the device's events, and may be off by a few µs",
    )
    THREADS_CHANGED = "threads-changed", "the call changed torch's number of threads"
    RECOMPILE = (
        "recompile",
        "it was compiled again during the timing, and the time includes that; add +dynamic to the backend",
    )
    GRAPH_BREAK = (
        "graph-break",
        "torch.compile split the call, and runs a part of it eagerly; torch._dynamo.explain shows where",
    )
    EAGER_FALLBACK = "eager-fallback", "torch.compile captured nothing, so this is eager's time plus the wrapper's"
    NO_KERNEL = "no-kernel", "Inductor generated no kernel of its own, so it calls the same library as eager does"
    PER_SHAPE = "per-shape", "no single exported program fits all the shapes, so each shape has its own"
    NO_FLOAT64 = "no-float64", "the call cannot run in float64, so its error is measured against eager's result"
    UNCHECKED = (
        "unchecked",
        "its result was not checked: there was nothing to compare with float64, or too little memory for that",
    )
    FROM_PYTHON = "from-python", "it was given as Python objects, so no command reproduces it"
    IN_PROCESS = "in-process", "it was timed briefly in your own process, whose state may affect the time"
    OTHER_INPUTS = "other-inputs", "the two sides take different inputs, so their outputs were not compared"
    SHAPES_ONLY = (
        "shapes-only",
        "the outputs are random or uninitialised, so only their shapes and dtypes were compared",
    )
    MAKES_INPUTS = (
        "makes-inputs",
        "the time includes making its random inputs; write them as T([64, 64]), or name them with --let",
    )
    WHOLE_STEP = (
        "whole-step",
        "it is a training step. Its forward, backward and optimizer are timed as one, with gradients on, and listed as"
        " forward",
    )
    UNCONVERTED = (
        "unconverted",
        "no input or output has the run's dtype and device. Only arguments are converted, not tensors that a"
        " function holds",
    )
    KEEPS_ANSWERS = (
        "keeps-answers",
        "it is fast only on values that it has just seen, as if it cached its answers, so a real call costs more",
    )
    BEYOND_LIMIT = (
        "beyond-limit",
        "the time is too short to be true: this machine cannot move the call's bytes that fast",
    )
    SHRUNK = (
        "shrunk",
        "the problem was too large, so it was checked and timed at smaller sizes; --set chooses them",
    )
    WEAK = "too-weak", "on this problem, a constant or an answer that is 1% off would also pass, so a pass says little"
    NO_BACKWARD = "no-backward", "the candidate lacks some gradients, so none were checked; use it only for inference"
    OTHER_CONDITIONS = (
        "other-conditions",
        "the two results timed it under different conditions, so its ratio is left out of the means",
    )
    RAW = (
        "raw",
        "the ratio does not allow for the machine's speed, because the machines or Pythons differ, or a file has no"
        " record of it",
    )
    SCALED = (
        "scaled",
        "the machine never ran equally fast in both runs, so the ratio is an estimate, with a wide interval",
    )


class IdleCause(Term):
    """Why a device was idle during a trace."""

    LAUNCH = "launch", "the host was running operators, but launched their kernels more slowly than the device ran them"
    SYNC = "sync", "the host waited for a result, as in item() or a blocking copy, and then had to catch up"
    DATA_LOADING = "data_loading", "the host was fetching a batch"
    PYTHON = "python", "the host ran other Python, or operators on CPU tensors"
    QUEUED = "queued", "the next kernel had been launched, and was starting or waiting for another stream"
    PROFILER = "profiler", "the profiler itself held up the host"
    UNKNOWN = "unknown", "the trace lacks the launch of the next kernel"


class Agreement(StrEnum):
    """How far the outputs of two right implementations of a call must agree."""

    VALUES = auto()
    ROUNDED = auto()  # in their values, in whichever dtype
    MAGNITUDES = auto()
    SHAPE = auto()


FAILURES = (Status.ERROR, Status.TIMEOUT, Status.CRASHED, Status.MISMATCH)
REGRESSIONS = (Verdict.SLOWER, Verdict.MISMATCH, Verdict.FAILED, Verdict.MISSING)
CHANGES = (Verdict.SLOWER, Verdict.FASTER)
