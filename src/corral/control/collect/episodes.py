"""The latest episodes of training, in the env's own units."""

from collections import deque
from collections.abc import Sequence

from corral.control.envs.base import Episode
from corral.core.protocols import Metrics, State

RECENT_EPISODES = 100


class EpisodeStatistics:
    def __init__(self, agents: Sequence[str]) -> None:
        self.count = 0
        self._names = ["episode_return", "episode_length", *(f"episode_return_{agent}" for agent in agents)]
        self._recent: deque[tuple[float, ...]] = deque(maxlen=RECENT_EPISODES)

    def add(self, episodes: Sequence[Episode]) -> None:
        self.count += len(episodes)
        for episode in episodes[-RECENT_EPISODES:]:
            self._recent.append((episode.reward, episode.length, *episode.shares.values()))

    def metrics(self) -> Metrics:
        columns = zip(*self._recent, strict=True)
        means = [sum(column) / len(column) for column in columns] or [None] * len(self._names)
        return {**dict(zip(self._names, means, strict=True)), "episodes": self.count}

    def state_dict(self) -> State:
        return {"count": self.count, "recent": list(self._recent)}

    def load_state_dict(self, state: State) -> None:
        self.count = state["count"]
        self._recent = deque(map(tuple, state["recent"]), maxlen=RECENT_EPISODES)
