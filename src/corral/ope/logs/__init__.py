"""Logged steps: found, read, checked and sorted into episodes."""

from corral.ope.logs.episodes import Episodes
from corral.ope.logs.read import Logs, read_logs

__all__ = ["Episodes", "Logs", "read_logs"]
