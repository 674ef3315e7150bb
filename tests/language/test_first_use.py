"""The slips and puzzles of someone who teaches a model a tool for the first time."""

import json
import stat
from pathlib import Path

import pytest
import transformers
from agents import AGENTS, WITH_TOOLS, WITHOUT_TOOLS, calling, make_model, teaching

import corral


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("plain"), WITHOUT_TOOLS)


def test_an_export_describes_tools_as_training_did(plain):
    config = teaching(plain, stop={"steps": 1})
    trained = config.build().task.prompts.training[0]
    (folder,) = corral.export(corral.train(config), "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = trained.content + trained.columns["completion"]
    tools = json.loads((folder / "tools.json").read_bytes())
    written = tokenizer.apply_chat_template(chat, tools=tools, return_dict=False)
    assert (
        written[:-1] == trained.tokens + trained.demonstration.tokens
    )  # A line break follows the end token.
    assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}) == 1

    again = teaching(str(folder)).build().task.prompts.training[0]
    assert (again.tokens, again.demonstration) == (trained.tokens, trained.demonstration)
    (native,) = corral.export(corral.train(teaching(make_model(Path("own")), stop={"steps": 1})), "native")
    assert transformers.AutoTokenizer.from_pretrained(native).chat_template == WITH_TOOLS


def triple(n: int) -> int:
    """Three times n."""
    return 3 * n


def test_demonstrations_that_cannot_be_followed_draw_warnings(plain, caplog):
    start = {"path": f"{AGENTS}:demonstrations", "steps": 1}
    config = calling(plain, warm_start=start, max_new_tokens=3)
    corral.train(config.replace(tools=[triple]))
    assert "calls 'double', which is not among its tools" in caplog.text
    assert "Raise max_new_tokens from 3" in caplog.text and "have had the same reward" in caplog.text
    assert config.replace(warm_start=None).warm_start_config() is None


def lower(completions):
    return [len(text.lower()) for text in completions]


def test_with_tools_a_completion_is_always_messages(plain):
    config = calling(plain, max_new_tokens=3, eval={"samples": 1})
    corral.evaluate(config, episodes=2, completions="said.jsonl")
    lines = Path("said.jsonl").read_text().splitlines()
    assert [json.loads(line)["completion"][-1]["role"] for line in lines] == ["assistant"] * 2
    with pytest.raises(corral.CorralError, match=r'completion\[-1\]\["content"\]'):
        corral.evaluate(config.replace(rewards=[lower]), episodes=1)
