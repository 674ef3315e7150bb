"""The sections for a run's further metrics: success, agents, the user's own, losses and entropy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from corral.report import charts
from corral.report.curves import Group
from corral.report.panels import Panel, charted, listed

_CHARTS_IN_PANEL = 12
_CHARTS_IN_PAGE = 120

_SUCCESS = ("episode_success", "eval_success_at_end", "eval_success_once")
_ENDINGS = ("eval_win", "eval_draw", "eval_loss")
_TURNS = ("turns", "tool_calls", "tool_errors")
_BEFORE_LOSS_TERMS = ("loss", "entropy")
_AFTER_LOSS_TERMS = ("q", "explained_variance", "grad_norm", "group_reward_std", "sampling_gap")
_SHOWN_ELSEWHERE = {
    "steps", "seconds", "rollout_seconds", "update_seconds", "evaluation_seconds", "kl", "early_stop",
    "reference_kl", "samples",
}  # fmt: skip
_NOT_DRAWN = {
    "updates", "engine", "episodes", "episode_length", "eval_length", "lr", "critic_lr", "clip",
    "clip_fraction", "entropy_coef", "last_kl", "batch_updates", "staleness", "largest_staleness",
    "staleness_counts", "dropped_gradients", "worker_gradients", "epsilon", "noise", "replay_transitions",
    "completion_length", "truncated_fraction", "unscored_fraction", "overlong_prompts", "groups",
    "skipped_rows", "kl_coef", "max_new_tokens", "group_size", "data_passes", "eval_completion_length",
    "eval_truncated_fraction", "equal_groups_fraction", "sync_gap", "sync_seconds", "tokens", "eval_turns",
    "eval_tool_calls", "eval_tool_errors",
}  # fmt: skip
"""The rest of the built-in algorithms' keys. Any other key is taken for the user's own."""

Members = dict[int, Group]
"""Groups, by the number of their colour."""


class _Chart(NamedTuple):
    title: str
    key: str
    members: Members


class _Topic(NamedTuple):
    title: str
    charts: list[_Chart]
    not_drawn: Sequence[str] = ()


def learning_keys(members: Members) -> list[str]:
    """What the learning curves show: the return in training, eval.metric, and the return in evaluation."""
    training = [group.training_key for group in members.values()]
    evaluated = [f"eval_{key.removeprefix('episode_')}" for key in training]
    return list(dict.fromkeys([*training, *(group.evaluation_key for group in members.values()), *evaluated]))


def of_tasks(tasks: Sequence[tuple[str, Members]]) -> list[list[Panel]]:
    """The panels of each task. They share a budget of charts, so that the page stays quick."""
    topics = [[topic for topic in _topics(*task) if topic.charts or topic.not_drawn] for task in tasks]
    sizes = [len(topic.charts) for own in topics for topic in own]
    limit = _CHARTS_IN_PANEL
    while limit > 1 and sum(min(size, limit) for size in sizes) > _CHARTS_IN_PAGE:
        limit -= 1
    return [[_panel(topic, limit) for topic in own] for own in topics]


def _topics(task: str, members: Members) -> list[_Topic]:
    keys = _keys(members.values())
    own = _info_charts(members)
    taken = {chart.key for chart in own} | _SHOWN_ELSEWHERE
    success = [key for key in _SUCCESS if key in keys]
    turns = [key for key in _TURNS if key in keys]
    # Draws and losses by side would crowd out the wins against each opponent.
    endings = [key for key in keys if "eval_win" in keys and key not in taken and key.startswith(_ENDINGS)]
    games = [key for key in endings if key in _ENDINGS or key.startswith("eval_win")]
    taken |= set(endings)
    agents = _agent_keys([key for key in keys if key not in taken])
    terms = [key for key in keys if key.endswith("_loss") and key not in taken and key not in agents]
    optimisation = [*_BEFORE_LOSS_TERMS, *terms, *_AFTER_LOSS_TERMS]
    taken |= {*success, *turns, *agents, *optimisation, *learning_keys(members), *_NOT_DRAWN}
    own += [_Chart(key, key, members) for key in keys if key not in taken]
    others = dict.fromkeys(key for group in members.values() for run in group.runs for key in run.other_keys)
    no_numbers = [key for key in others if key not in taken and key not in keys]
    topics = [
        _Topic(f"Success: {task}", [_Chart(key, key, members) for key in success]),
        _Topic(f"Games: {task}", [_Chart(key, key, members) for key in games]),
        _Topic(f"Turns: {task}", [_Chart(key, key, members) for key in turns]),
        _Topic(f"Agents: {task}", [_Chart(key, key, members) for key in agents]),
        _Topic(f"Your own metrics: {task}", own, no_numbers),
    ]
    # One algorithm's loss or entropy is not another's, whatever its name.
    for algorithm in dict.fromkeys(map(_algorithm, members.values())):
        alike = {index: group for index, group in members.items() if _algorithm(group) == algorithm}
        logged = _keys(alike.values())
        drawn = [_Chart(key, key, alike) for key in optimisation if key in logged]
        rest = [key for key in logged if key in _NOT_DRAWN and key not in learning_keys(members)]
        if drawn:
            topics.append(_Topic(f"Losses: {algorithm} on {task}", drawn, rest))
    return topics


def _info_charts(members: Members) -> list[_Chart]:
    """Training beside evaluation. A key's sum and its last value get charts of their own."""
    alike: dict[tuple[str, str], Members] = {}
    for index, group in members.items():
        for key, reduction in group.info_reductions().items():
            alike.setdefault((key, reduction), {})[index] = group
    found = []
    for (name, reduction), own in alike.items():
        for key in (f"info_{name}", f"eval_{name}"):
            if any(group.finals(key) for group in own.values()):
                found.append(_Chart(f"{key} ({reduction})", key, own))
    return found


def _agent_keys(keys: Sequence[str]) -> list[str]:
    """Each agent's return in training, beside that in evaluation."""
    by_agent: dict[str, list[str]] = {}
    for key in keys:
        if key.startswith(("episode_return_", "eval_return_")):
            by_agent.setdefault(key.partition("_return_")[2], []).append(key)
    return [key for own in by_agent.values() for key in sorted(own)]


def _panel(topic: _Topic, limit: int) -> Panel:
    plots = []
    shown: Members = {}
    for chart in topic.charts[:limit]:
        bands = {i: band for i, group in chart.members.items() if (band := group.band("steps", chart.key))}
        plots.append(charts.small_curves(bands, chart.title))
        shown |= {index: chart.members[index] for index in bands}
    notes = []
    if left_out := [chart.title for chart in topic.charts[limit:]]:
        notes.append(f"Left out, to keep the page short: {listed(left_out)}.")
    if topic.not_drawn:
        notes.append(f"Also in metrics.jsonl, and not drawn: {listed(topic.not_drawn)}.")
    return charted(topic.title, dict(sorted(shown.items())), plots, " ".join(notes))


def _keys(groups: Iterable[Group]) -> dict[str, None]:
    return dict.fromkeys(key for group in groups for run in group.runs for key in run.numeric_keys())


def _algorithm(group: Group) -> str:
    return str(group.config.get("algorithm"))
