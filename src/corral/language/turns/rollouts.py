"""Playing completions out, turn by turn. Sampled tokens are kept as they are, and replies are appended."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from corral.core.errors import CorralError
from corral.language.data.calls import Call, Turn
from corral.language.data.chat import Chat
from corral.language.data.prompt_set import ENVIRONMENT, Completion, Prompt
from corral.language.data.prompts import Content, Messages
from corral.language.generate.base import Generator, Request, Sample
from corral.language.turns.environment import Environment
from corral.language.turns.tools import Tools
from corral.runtime.concurrency import Caller, run_all
from corral.runtime.seeds import derive_seed


class Start(NamedTuple):
    prompt: Prompt
    seed: int
    game_seed: int = 0
    """The same for a whole group, whose rewards are compared."""


@dataclass
class _Rollout:
    item: Completion
    seed: int
    game: Any = None
    is_over: bool = False


class Player:
    """Without tools or an environment, a completion is over after its first turn."""

    def __init__(
        self,
        chat: Chat,
        tools: Tools,
        caller: Caller,
        max_turns: int,
        environment: Environment | None = None,
        opening: Callable[[Prompt, Content | None], Prompt] = lambda prompt, _: prompt,
    ) -> None:
        """`opening` gives a row's prompt, once the environment has said how the game begins."""
        self._chat, self._tools, self._caller, self._max_turns = chat, tools, caller, max_turns
        self._environment, self._opening = environment, opening

    def play(
        self, generator: Generator, starts: Sequence[Start], limit: int, temperature: float
    ) -> list[Completion]:
        """`limit` bounds each completion's tokens, with the replies between its turns."""
        rollouts = [_Rollout(Completion(start.prompt, [], "", False), start.seed) for start in starts]
        try:
            self._begin(rollouts, starts)
            for turn in range(self._max_turns):
                if not (live := [rollout for rollout in rollouts if not rollout.is_over]):
                    break
                samples = generator.generate(
                    [_request(rollout, turn, limit) for rollout in live], temperature
                )
                turns = [self._take(rollout, sample) for rollout, sample in zip(live, samples, strict=True)]
                self._respond(live, turns, limit, is_last=turn + 1 == self._max_turns)
        except BaseException:
            with suppress(CorralError):  # The first failure is the one to tell of.
                self._close(rollouts)
            raise
        self._close(rollouts)
        return [rollout.item for rollout in rollouts]

    def _begin(self, rollouts: Sequence[_Rollout], starts: Sequence[Start]) -> None:
        if not (environment := self._environment):
            return

        async def begin(rollout: _Rollout, start: Start) -> Content | None:
            rollout.game = await environment.make()
            return await environment.reset(rollout.game, start.game_seed, copy.deepcopy(start.prompt.columns))

        for rollout, first in zip(rollouts, run_all(map(begin, rollouts, starts)), strict=True):
            rollout.item.prompt = self._opening(rollout.item.prompt, first)
            rollout.item.scores[ENVIRONMENT] = 0.0

    def _take(self, rollout: _Rollout, sample: Sample) -> Turn:
        item, schemas = rollout.item, self._tools.schemas
        item.tokens += sample.tokens
        item.is_sampled += [True] * len(sample.tokens)
        item.log_probs += sample.log_probs
        item.is_truncated = sample.tokens[-1] not in self._chat.end_tokens
        is_read = schemas and not item.is_truncated
        turn = (
            self._chat.read(sample.tokens, schemas) if is_read else Turn(self._chat.decode(sample.tokens), [])
        )
        item.text = turn.text
        item.messages.append(turn.message())
        rollout.is_over = not (turn.calls or self._environment)  # A turn that was cut off is still a move.
        return turn

    def _respond(
        self, rollouts: Sequence[_Rollout], turns: Sequence[Turn], limit: int, is_last: bool
    ) -> None:
        async def replies(rollout: _Rollout, turn: Turn) -> Messages:
            if not turn.calls:
                return await self._move(rollout, turn.text)
            # A tool may do things, so none is called whose reply the model would never see.
            calls = [] if is_last else turn.calls
            return await asyncio.gather(*(self._use_tool(rollout.item, call) for call in calls))

        waiting = [
            (rollout, turn) for rollout, turn in zip(rollouts, turns, strict=True) if not rollout.is_over
        ]
        if not waiting:
            return
        for (rollout, _), messages in zip(waiting, run_all(replies(*own) for own in waiting), strict=True):
            if rollout.is_over:
                continue
            item, tokens = rollout.item, [] if is_last else self._chat.reply(messages)
            if is_last or item.is_truncated or len(item.tokens) + len(tokens) >= limit:
                rollout.is_over = item.is_truncated = True
            else:
                item.tokens += tokens
                item.is_sampled += [False] * len(tokens)
                item.messages += messages

    async def _use_tool(self, item: Completion, call: Call) -> dict[str, Any]:
        reply, is_error = await self._tools.answer(call, self._caller)
        item.tool_calls += 1
        item.tool_errors += is_error
        return {"role": "tool", "name": call.name or "", "content": _encodable(reply)}

    async def _move(self, rollout: _Rollout, text: str) -> Messages:
        assert self._environment
        step, item = await self._environment.step(rollout.game, text), rollout.item
        item.scores[ENVIRONMENT] = (item.scores[ENVIRONMENT] or 0.0) + step.reward
        rollout.is_over, item.is_truncated = step.is_done, item.is_truncated or step.is_truncated
        return [] if step.is_done else [{"role": "user", "content": _encodable(step.observation)}]

    def _close(self, rollouts: Sequence[_Rollout]) -> None:
        if environment := self._environment:
            run_all(environment.close(rollout.game) for rollout in rollouts)


def _request(rollout: _Rollout, turn: int, limit: int) -> Request:
    item, seed = rollout.item, derive_seed(rollout.seed, "turn", turn) if turn else rollout.seed
    return Request(item.prompt.tokens, seed, limit - len(item.tokens), tuple(item.tokens))


def _encodable(text: str) -> str:
    """Without halves of characters, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
