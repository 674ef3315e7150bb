"""Logged steps: found, read, checked and sorted into episodes."""

from corral.data.logs.episodes import Episodes
from corral.data.logs.read import Logs, read_logs
from corral.data.logs.roles import Wanted

__all__ = ["Episodes", "Logs", "Wanted", "read_logs"]
