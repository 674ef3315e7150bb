"""Finding a stored policy, and loading it without its algorithm."""

import inspect
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from corral.core import references, registry
from corral.core.config import RunConfig
from corral.core.errors import InputError, suggest
from corral.core.log import log
from corral.core.protocols import Policy
from corral.runtime.storage import files
from corral.runtime.storage.checkpoints import MANIFEST, Checkpoint
from corral.runtime.storage.run import PathLike, RunFolder


def load_policy(
    run: PathLike, checkpoint: PathLike = "best", *, trust_code: bool = False, **code: Any
) -> Any:
    """The policy of a run, or of a checkpoint's folder, on the CPU.

    `checkpoint` is `best`, `latest` or a path. Code that the run names, such as its own network, is imported
    only with `trust_code=True`; or pass the object itself, as in `network=MyNetwork`.
    """
    found = find_policy(Path(run).expanduser(), checkpoint)
    kind = found.manifest.policy
    if kind not in registry.POLICIES and not references.is_reference(kind):
        raise InputError(f"{found.path} holds a policy of the kind '{kind}', which needs a later Corral.")
    if kind not in registry.POLICIES and not trust_code:
        raise InputError(
            f"This policy is a {kind}. Loading it runs that code: pass trust_code=True to allow it."
        )
    registry.require_extra_of(kind)
    policy_class = references.resolve(registry.POLICIES.get(kind, kind), "policy")
    known = set(inspect.signature(policy_class.from_state).parameters) - {"state"}
    if name := next((name for name in code if name not in known), None):
        raise InputError(f"load_policy has no argument '{name}' for this policy.{suggest(name, known)}")
    return policy_class.from_state(found.read("policy"), trust_code=trust_code, **code)


def export(
    run: PathLike, out: PathLike, *, checkpoint: PathLike = "best", merge_lora: bool = False, **code: Any
) -> list[Path]:
    """Write a run's policy to the new path `out`, for use without Corral. Gives what it wrote."""
    path = Path(out).expanduser()
    policy = load_policy(run, checkpoint, **code)
    if not hasattr(policy, "export"):
        raise InputError(f"A {type(policy).__name__} has no export. Use it through corral.load_policy.")
    with files.atomic_output(path) as draft:
        policy.export(draft, merge_lora=merge_lora)
        return [path.parent / written.name for written in sorted(draft.parent.iterdir())]


@contextmanager
def restored(config: RunConfig, run: PathLike, checkpoint: PathLike) -> Iterator[tuple[Any, Checkpoint]]:
    """A run's algorithm with a stored policy, to play and not to train."""
    from corral.runtime.randomness import preserved_globals  # It imports torch.

    found = find_policy(Path(run).expanduser(), checkpoint)
    with preserved_globals(), closing(config.for_evaluation().build()) as algorithm:
        load_weights(algorithm.policy, found)
        algorithm.steps = found.manifest.steps  # Schedules stand where they did.
        yield algorithm, found


def load_weights(policy: Policy, found: Checkpoint) -> None:
    if found.manifest.policy != policy.kind:
        raise InputError("The saved policy does not fit: it comes from another kind of algorithm.")
    policy.load_state_dict(found.read("policy"))


def find_policy(run: Path, checkpoint: PathLike = "best") -> Checkpoint:
    """The checkpoint to take a policy from, verified. Says which one it is."""
    which = os.fspath(checkpoint)
    if which in ("best", "latest") and not (run / MANIFEST).exists():
        found = RunFolder.open(run).checkpoints.pick(which, ["policy"])
        if which == "best" and found.manifest.score is None:
            which = "latest (no evaluated one is at hand)"
    else:
        found = Checkpoint.open(run if which in ("best", "latest") else _named_checkpoint(run, which))
        found.verify(["policy"])
        which = "given"
    place = os.path.relpath(found.path)
    log.info(f"Using the {which} checkpoint, at {found.manifest.steps:,} steps: {place}")
    return found


def _named_checkpoint(run: Path, name: str) -> Path:
    for path in (Path(name).expanduser(), run / name, run / "checkpoints" / name):
        if (path / MANIFEST).exists():
            return path
    choices = ["best", "latest", *sorted(path.name for path in run.glob("checkpoints/step-*"))]
    raise InputError(f"There is no checkpoint '{name}'.{suggest(name, choices)}")
