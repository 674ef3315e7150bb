"""From paths to the one file."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2

from corral.core.errors import InputError, check_format, describe
from corral.core.recipes import RECORD
from corral.ope.results import RESULT_FORMAT as OPE_FORMAT
from corral.regress import results as suites
from corral.report import curves, results, search_file, searches, sections
from corral.report.panels import Panel
from corral.runtime.storage import files

_MARK = b'<meta name="generator" content="Corral">'


def write(sources: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out needs a name that ends in .html (got {out}).")
    if out.exists() and not (out.is_file() and _MARK in out.read_bytes()):
        raise InputError(f"{out} already exists, and is no earlier report. Give --out a new name.")
    if missing := [source for source in sources if not source.exists()]:
        raise InputError(f"There is no run or file {missing[0]}.")
    # The browser draws the text, so a glyph that Matplotlib's font lacks does no harm.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        runs, result_files = _find(sources)
        shown = [section for file in result_files for section in _of_result(file)]  # Verdicts come first.
        shown += sections.of_runs(*curves.pool(runs)) if runs else []
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, template.render(sections=shown).encode(errors="replace").decode())


def _find(sources: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The folders of runs and the files of results, each once."""
    runs: list[Path] = []
    result_files: list[Path] = []
    for source in sources:
        if source.is_file():
            result_files.append(source)
        elif (source / RECORD).exists():
            runs.append(source)
        else:
            found = [file for file in _below(source, search_file.NAME) if search_file.is_search(file)]
            folders = [record.parent for record in _below(source, RECORD)] or ([] if found else [source])
            # A search's trials are shown with it.
            runs += [run for run in folders if not any(run.is_relative_to(file.parent) for file in found)]
            result_files += found
    return _distinct(runs), _distinct(result_files)


def _below(folder: Path, name: str) -> list[Path]:
    """Files in it, or one or two levels down, as --seeds lays them out."""
    found = [file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}{name}")]
    return sorted(found, key=lambda file: file.parent)


def _distinct(paths: Sequence[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _of_result(file: Path) -> list[Panel]:
    values = suites.read_json(file)
    kind = values.get("kind") if isinstance(values, dict) else None
    if kind == "regress":
        return results.of_regress(suites.read(file))
    if kind == "search":
        return searches.of_search(search_file.parse(values, file))
    if kind not in ("ope", "ope_ranking"):
        raise InputError(
            f"{file} is no result. Give the folder of a run or a search, "
            "or the JSON of regress --out or ope --json."
        )
    check_format(values.get("format"), OPE_FORMAT, file)
    try:
        return results.of_ope(values)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({describe(error)}). Write it again with ope --json.") from error
