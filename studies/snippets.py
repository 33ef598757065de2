"""How many of the statements that people time in PyTorch's issues run as one line of `opperf run`.

    python studies/snippets.py studies/snippets/FILE.toml

A snippet counts if its statement and its set-up, as they stand in the file, give a forward time, or one that
is withheld because the machine is busy.
"""

import argparse
import tomllib
from pathlib import Path

from benchmark.base.errors import UsageError
from benchmark.cli.parser import Parser


def outcome(snippet: dict) -> str | None:
    """None if it runs."""
    lets = [word for let in snippet.get("let", ()) for word in ("--let", let)]
    parser = Parser("run")
    try:
        given = parser.read([snippet["time"], *lets, "-r", "3", "--threads", "1", *snippet.get("flags", ())])
        (row,) = parser.kind.read(given, in_shell=True, in_haste=True).perform().rows
    except UsageError as error:
        return f"refused: {error}"
    is_timed = row.status == "ok" and row.forward.best_us
    return None if is_timed or "busy" in row.flags else f"{row.status}: {row.reason}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    snippets = tomllib.loads(parser.parse_args().file.read_text())["snippet"]
    failed = 0
    for snippet in snippets:
        if problem := outcome(snippet):
            failed += 1
            print(f"pytorch/pytorch#{snippet['issue']} {problem}", flush=True)
    print(f"{len(snippets) - failed} of {len(snippets)} run")


if __name__ == "__main__":
    main()
