"""The `corral` command. Exit status: 0 done, 1 failed, 2 bad input, 128 + N after signal N."""

import io
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Parameter

from corral.cli import catalog, checks, imports, offline, runs, tuning
from corral.core.errors import CorralError, InputError, Interrupted, exits_as_failures, plain_os_errors

app = App(
    name="corral",
    help="Train, evaluate, compare and export reinforcement-learning policies.",
    help_epilogue="With any command, --debug shows the traceback behind an error.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(runs.train, sort_key=1)
app.command(runs.resume, sort_key=2)
app.command(runs.evaluate, name="eval", sort_key=3)
app.command(tuning.tune, sort_key=3.5)
app.command(offline.record, sort_key=4)
app.command(offline.ope, sort_key=5)
app.command(runs.export, sort_key=6)
app.command(checks.regress, sort_key=7)
app.command(checks.report, sort_key=8)
app.command(imports.import_rllib, sort_key=9)
app.command(imports.import_sb3, sort_key=9.5)
app.command(catalog.recipes, sort_key=10)
app.command(catalog.config, sort_key=11)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with plain_os_errors(), exits_as_failures():
            app([word for word in words if word != "--debug"], exit_on_error=False, print_error=False)
    except CycloptsError as error:
        return _fail(f"{error}\nSee `corral --help`, or `corral COMMAND --help`.", 2)
    except CorralError as error:
        if "--debug" in words:
            traceback.print_exception(error)
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return _fail(message, 2 if isinstance(error, InputError) else 1)
    except MemoryError as error:
        return _fail(f"Out of memory. Use fewer envs, a smaller batch or a smaller model. {error}", 1)
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    return 0


def _fail(message: str, status: int) -> int:
    with suppress(OSError):  # The status must get out, even if the terminal has gone.
        print(f"error: {message}", file=sys.stderr)
    return status
