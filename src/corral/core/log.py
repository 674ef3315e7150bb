"""Corral's logger, and the format of numbers and tables in its messages."""

import logging
import sys
from functools import cache


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each message, because the progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        except OSError:  # A closed pipe or a full disk under stderr must not end the run.
            self.handleError(record)


log = logging.getLogger("corral")
log.addHandler(_StderrHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def rounded(value: float | None) -> str:
    """A number to four significant digits, or from 1,000 up as a whole number."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:.4g}"


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
