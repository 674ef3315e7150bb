"""Logged steps: found, read, checked and sorted into episodes."""

from corral.data.logs.episodes import Episodes
from corral.data.logs.read import Logs, read_logs

__all__ = ["Episodes", "Logs", "read_logs"]
