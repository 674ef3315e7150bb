"""From paths to the one file."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2

from corral.core.errors import InputError, check_format, describe
from corral.core.recipes import RECORD
from corral.ope.results import RESULT_FORMAT as OPE_FORMAT
from corral.regress import results
from corral.report import curves, sections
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
        runs = {run.resolve(): run for source in sources if not source.is_file() for run in _runs_in(source)}
        shown = sections.of_runs(*curves.pool(list(runs.values()))) if runs else []
        shown += [section for source in sources if source.is_file() for section in _of_result(source)]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, template.render(sections=shown).encode(errors="replace").decode())


def _runs_in(folder: Path) -> list[Path]:
    """Itself, or the runs one or two levels down, as --seeds lays them out."""
    below = sorted(record.parent for depth in ("*", "*/*") for record in folder.glob(f"{depth}/{RECORD}"))
    return [folder] if (folder / RECORD).exists() else below or [folder]


def _of_result(file: Path) -> list[sections.Panel]:
    values = results.read_json(file)
    kind = values.get("kind") if isinstance(values, dict) else None
    if kind == "regress":
        return sections.of_regress(results.read(file))
    if kind not in ("ope", "ope_ranking"):
        raise InputError(
            f"{file} is no result. Give a run's folder, or the JSON of regress --out or ope --json."
        )
    check_format(values.get("format"), OPE_FORMAT, file)
    try:
        return sections.of_ope(values)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({describe(error)}). Write it again with ope --json.") from error
