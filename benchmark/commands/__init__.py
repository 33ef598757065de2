"""One folder a command: what it asks for, and the rows that it makes. Private."""

# `NAME/command.py` holds the class `Name`. It is imported only when it is wanted.
COMMANDS = {
    "run": "time calls or the catalogue, forward and backward (the default)",
    "list": "show the catalogue's operators, categories or cases",
    "report": "render saved results in another format, merging several files",
    "parse": "turn a profiler dump into a per-operator table",
    "ab": "compare two calls, or two settings, live and in pairs",
    "verify": "check kernels against a reference, and time those that are right",
    "advise": "find faster ways to get the same result, for a call, a model or a dump",
    "compare": "compare two saved results",
    "history": "find the steps in a series of saved runs",
    "bisect": "find the commit or environment that made a call slower",
    "range": "list a model's nodes, or compare two backends on a range of them",
    "minimize": "find the smallest ranges of a model that make one backend slower than another",
    "model": "show where a model's time goes, or what rewriting its graph is worth",
    "overhead": "show the fixed cost of a call, layer by layer",
    "doctor": "say whether this machine can be measured, and what to change",
}
