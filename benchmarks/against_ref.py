"""The `perf` suite, in turns with the source of a git ref: against_ref.py REF [FLAGS of corral regress].

The ref gets an environment that holds only its source, and borrows every package from this one.
"""

import io
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from corral.cli import main


def environment_of(ref: str, folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", ref, "src"], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE
    )
    if archive.returncode:
        raise SystemExit(2)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")}))
    (packages / "ref.pth").write_text(f"{folder / 'src'}\n{sysconfig.get_path('purelib')}\n")
    return folder / "venv" / "bin" / "python"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        python = environment_of(sys.argv[1], Path(name))
        sys.exit(main(["regress", "perf", "--against", str(python), *sys.argv[2:]]))
