"""The command line: picks the command, runs it, prints its result and gives the exit status. Private."""

from __future__ import annotations

import io
import signal
import sys
from collections.abc import Sequence

from benchmark.base.errors import UsageError, one_line, unknown
from benchmark.base.progress import silence, tell
from benchmark.cli.parser import DefaultParser, Parser
from benchmark.commands import COMMANDS
from benchmark.commands.shared.command import Command, Interrupted
from benchmark.commands.shared.destination import Unsaved
from benchmark.results.exports import format_of, render_for_screen
from benchmark.results.result import Result

_INTERRUPTED = 130  # the exit status that a shell gives a program ended by Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, by default this process's arguments, and return the exit status.

    That is 0 for success, 1 if the command's result is a failure, 2 for wrong usage and 130 after Ctrl-C.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if argv is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop saves the run, as Ctrl-C does
    try:
        return _perform(*_choose_parser(list(sys.argv[1:] if argv is None else argv)))
    except UsageError as error:
        tell(one_line(error, 1000))
        return 2
    except KeyboardInterrupt:
        tell("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:  # the reader of --help has left
        silence(sys.stdout)
        return 0


def _choose_parser(words: list[str]) -> tuple[Parser, list[str]]:
    """Return the parser of the command that the first word names, and the words left for it. The default is `run`."""
    if words and words[0] in COMMANDS:
        return Parser(words[0]), words[1:]
    if words and words[0].isidentifier():
        raise UsageError(f"{unknown('command', words[0], COMMANDS)} (to time an operator: opperf run --op NAME)")
    return DefaultParser(), words


def _print(text: str) -> None:
    """Write all of the text to standard output, or raise UsageError.

    Python does not notice a short write to an unbuffered stream, so the rest is offered until it is refused.
    """
    try:
        if not isinstance(raw := getattr(sys.stdout, "buffer", None), io.RawIOBase):
            print(text, end="", flush=True)
            return
        rest = memoryview(text.encode(sys.stdout.encoding, "backslashreplace"))
        while rest:
            rest = rest[raw.write(rest) or 0 :]
    except OSError as error:
        silence(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # the reader, such as head, has had enough
            raise UsageError(f"cannot write the output: {error.strerror}") from None


def _perform(parser: Parser, words: list[str]) -> int:
    """Run the command, show its result, and return the exit status.

    The result is shown as text, or in the format of `-f` if there is no file for that. It is also shown when the
    command was interrupted or its files could not be saved.
    """
    command = parser.kind.read(parser.read(words), progress=True, in_shell=True)
    name = format_of(command.destination.kind, None, None if command.output else command.output_format)
    try:
        result = command.perform()
    except Unsaved as unsaved:
        _print(render_for_screen(unsaved.typed_result, name))
        raise
    except Interrupted as interrupted:
        _show(command, interrupted.typed_result, name)
        raise
    _show(command, result, name)
    return command.exit_status(result)


def _show(command: Command, result: Result, name: str) -> None:
    """Print the result, and then on standard error where it was saved and the command's remarks."""
    _print(command.on_screen(result, name))
    if command.destination.files:
        tell(f"saved {', '.join(map(str, command.destination.files))}")
    for remark in command.remarks(result, name):
        tell(remark)
