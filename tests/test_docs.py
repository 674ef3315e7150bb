import re
import runpy
from pathlib import Path

import pytest
import reference
from stored import PROGRAMS, kit_names

import corral
from corral.regress import suite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def snippets(language):
    """Those of today's docs, and those that a release's docs had and today's no longer do."""
    names = {}
    for file in sorted(PROGRAMS.glob(f"*/snippets/*.{'py' if language == 'python' else language}")):
        names[file.read_text()] = f"{file.parents[1].name}-{file.stem}"
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            names[code] = f"{page.stem}-{number}"
    return [pytest.param(code, id=name) for code, name in names.items()]


@pytest.mark.filterwarnings("error::UserWarning:__main__")
@pytest.mark.parametrize("code", snippets("python"))
def test_python_snippets_run(code):
    Path("snippet.py").write_text(code)
    runpy.run_path("snippet.py", run_name="__main__")
    assert any(Path().glob("runs/*/checkpoints/step-*")) == ("train(" in code)


@pytest.mark.parametrize("recipe", snippets("yaml"))
def test_recipes_and_suites_validate(recipe):
    Path("snippet.yaml").write_text(recipe)
    if recipe.startswith("cases:"):
        assert len(suite.load("snippet.yaml")) == recipe.count("- name:")
    else:
        assert corral.load_config("snippet.yaml").name == "snippet"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in [
            text.lower().replace(" ", "-").replace("'", "") for text in headings
        ]


@pytest.mark.slow
def test_the_tutorial_works_as_written(cli):
    """A file's name is the last that the text above it mentions. Installing is left out."""
    _, *parts = re.split(r"```(\w*)\n", (ROOT / "docs/tutorial.md").read_text())
    text = ""
    for language, code, _, following in zip(*(parts[at::4] for at in range(4)), strict=True):
        if language in ("py", "yml"):
            Path(re.findall(r"`(\w+\.(?:py|yaml))`", text)[-1]).write_text(code)
        for program, *words in map(str.split, code.splitlines() if language == "sh" else ()):
            if program == "corral":
                status, _, errors = cli(*words)
                assert status == 0 and "warning" not in errors, (words, errors)
            elif program == "python":
                runpy.run_path(words[0])
        text = following
    assert corral.evaluate("runs/first").mean > -100 and Path("thermostat.onnx").exists()


def test_the_reference_is_what_the_code_says():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run make reference."


def test_every_public_name_is_documented():
    """As a whole name in inline code or in a snippet. Prose has words such as `train` by chance."""
    code = re.findall(r"```python.*?```|`[^`\n]+`", "".join(page.read_text() for page in PAGES), re.DOTALL)
    documented = set(re.findall(r"\w+", " ".join(code)))
    assert {*corral.__all__, *kit_names()} - documented == set()
    assert all(getattr(corral, name) for name in corral.__all__)
