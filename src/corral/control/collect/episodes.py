"""The latest episodes of training, in the env's own units."""

from collections import deque
from collections.abc import Sequence

from corral.control.config.base import InfoConfig
from corral.control.envs.base import Episode
from corral.core.protocols import Metrics, State

RECENT_EPISODES = 100
_SUCCESS = "success"


class EpisodeStatistics:
    def __init__(self, agents: Sequence[str], infos: Sequence[InfoConfig]) -> None:
        self.count = 0
        self._names = ["episode_return", "episode_length", *(f"episode_return_{agent}" for agent in agents)]
        self._recent: deque[tuple[float, ...]] = deque(maxlen=RECENT_EPISODES)
        self._infos = {own.key: f"{own.reduce} {own.key}" for own in infos}
        self._figures: deque[dict[str, float]] = deque(maxlen=RECENT_EPISODES)
        """What each said of its success and of `log.info`, whose keys may change on resuming."""
        self._tells_success = False

    def add(self, episodes: Sequence[Episode]) -> None:
        self.count += len(episodes)
        for episode in episodes[-RECENT_EPISODES:]:
            self._recent.append((episode.reward, episode.length, *episode.shares.values()))
            figures = {name: episode.info[key] for key, name in self._infos.items()}
            self._figures.append(figures | {_SUCCESS: float(bool(episode.success))})
            self._tells_success |= episode.success is not None

    def metrics(self) -> Metrics:
        columns = zip(*self._recent, strict=True)
        means = [sum(column) / len(column) for column in columns] or [None] * len(self._names)
        names = {f"info_{key}": name for key, name in self._infos.items()}
        if self._tells_success:  # Many envs mention success only when there was one.
            names["episode_success"] = _SUCCESS
        figures = {metric: self._mean(name) for metric, name in names.items()}
        return {**dict(zip(self._names, means, strict=True)), "episodes": self.count, **figures}

    def _mean(self, name: str) -> float | None:
        values = [figures[name] for figures in self._figures if name in figures]
        return sum(values) / len(values) if values else None

    def state_dict(self) -> State:
        figures = {"figures": list(self._figures), "tells_success": self._tells_success}
        return {"count": self.count, "recent": list(self._recent), **figures}

    def load_state_dict(self, state: State) -> None:
        self.count = state["count"]
        self._recent = deque(map(tuple, state["recent"]), maxlen=RECENT_EPISODES)
        self._figures = deque(state.get("figures", ()), maxlen=RECENT_EPISODES)
        self._tells_success = state.get("tells_success", False)
