"""Finding a stored policy, and loading it without its algorithm."""

import inspect
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from corral.core import identity, references, registry
from corral.core.config import RunConfig
from corral.core.errors import InputError, exits_as_failures, expanded, plain_os_errors, suggest
from corral.core.log import log
from corral.core.protocols import Policy
from corral.core.recipes import RECORD
from corral.core.section import leaves
from corral.runtime.storage import files, tasks
from corral.runtime.storage.checkpoints import MANIFEST, Checkpoint
from corral.runtime.storage.run import WARM_START, PathLike, RunFolder, is_run, trusts_code


def load_policy(
    run: PathLike, checkpoint: PathLike = "best", *, trust_code: bool = False, **code: Any
) -> Any:
    """The policy of a run, or of a checkpoint's folder, on the CPU.

    `checkpoint` is `best`, `latest` or a path. Code that the run names, such as its own network, is imported
    only with `trust_code=True`; or pass the object itself, as in `network=MyNetwork`.
    """
    found, trust_code = find_policy(expanded(run), checkpoint), trusts_code(run, trust_code)
    kind = found.manifest.policy
    if kind not in registry.POLICIES and not references.is_reference(kind):
        raise InputError(f"{found.path} holds a policy of the kind '{kind}', which needs a later Corral.")
    if kind not in registry.POLICIES and not trust_code:
        raise InputError(
            f"This policy is a {kind}. Loading it runs that code: pass trust_code=True to allow it."
        )
    if kind not in registry.POLICIES:
        log.info(f"Importing the code that {run} names: its policy's class, {kind}")
    registry.require_extra_of(kind)
    policy_class = references.resolve(registry.POLICIES.get(kind, kind), "policy")
    known = set(inspect.signature(policy_class.from_state).parameters) - {"state"}
    if name := next((name for name in code if name not in known), None):
        raise InputError(f"load_policy has no argument '{name}' for this policy.{suggest(name, known)}")
    state = found.read("policy")
    networks = {value for key, value in leaves(state) if key.endswith("model.network") and value}
    for network in [code["network"]] if code.get("network") else networks if trust_code else []:
        if network in networks:
            log.info(f"Importing the code that {run} names: model.network={network}")
        warn_of_another_network(found, network)
    return policy_class.from_state(state, trust_code=trust_code, **code)


def export(
    run: PathLike,
    out: PathLike,
    *,
    checkpoint: PathLike = "best",
    merge_lora: bool = False,
    trust_code: bool = False,
    **code: Any,
) -> list[Path]:
    """Write a run's policy to the new path `out`, for use without Corral. Gives what it wrote."""
    path = expanded(out)
    policy = load_policy(run, checkpoint, trust_code=trust_code, **code)
    if not hasattr(policy, "export"):
        raise InputError(f"A {type(policy).__name__} has no export. Use it through corral.load_policy.")
    with files.atomic_output(path) as draft:
        policy.export(draft, merge_lora=merge_lora)
        return [path.parent / written.name for written in sorted(draft.parent.iterdir())]


@contextmanager
def restored(config: RunConfig, run: PathLike, checkpoint: PathLike) -> Iterator[tuple[Any, Checkpoint]]:
    """A run's algorithm with a stored policy, to play and not to train."""
    from corral.runtime.randomness import preserved_globals  # It imports torch.

    found = find_policy(expanded(run), checkpoint)
    review_network(found, config)
    with (
        exits_as_failures(),
        preserved_globals(),
        closing(registry.algorithm_for(config).for_playing(config, found)) as algorithm,
    ):
        # Schedules stand where they did. A warm start's steps are not the run's.
        algorithm.steps = 0 if checkpoint == WARM_START else found.manifest.steps
        yield algorithm, found


def load_weights(policy: Policy, found: Checkpoint) -> None:
    if found.manifest.policy != policy.kind:
        raise InputError("The saved policy does not fit: it comes from another kind of algorithm.")
    policy.load_state_dict(found.read("policy"))


def review_network(found: Checkpoint, config: RunConfig) -> None:
    if network := dict(config.code_values()).get("model.network"):
        warn_of_another_network(found, network)


def warn_of_another_network(found: Checkpoint, code: Any) -> None:
    """Weights of the right shapes load into any network, whatever it computes."""
    run, network = found.path.absolute().parent.parent, identity.of_code(code)
    if is_run(run):
        task = tasks.recorded(RunFolder(run).record()).get(found.manifest.task, {})
        if not network.matches(task.get("model.network", network)):
            log.warning("The code of model.network is not what these weights were trained with.")


@plain_os_errors()
def find_init_from(config: RunConfig) -> Checkpoint | None:
    """The checkpoint that `config.init_from` names, if it names one."""
    try:
        return None if config.init_from is None else find_policy(Path(config.init_from))
    except InputError as error:
        raise InputError(f"init_from: {error}") from error


def find_policy(run: Path, checkpoint: PathLike = "best") -> Checkpoint:
    """The checkpoint to take a policy from, verified. Says which one it is."""
    which = os.fspath(checkpoint)
    if which == WARM_START and (run / WARM_START / RECORD).is_file():
        return find_policy(run / WARM_START)
    if which in ("best", "latest") and not (run / MANIFEST).exists():
        found = RunFolder.open(run).checkpoints.pick(which)
        if which == "best" and found.manifest.score is None:
            which = "latest (none has a score)"
    else:
        found = Checkpoint.open(run if which in ("best", "latest") else _named_checkpoint(run, which))
        found.hold_policy()
        which = "given"
    place = os.path.relpath(found.path)
    if "training.json" in found.manifest.checksums:
        log.info(f"Using the {which} checkpoint, at {found.manifest.steps:,} steps: {place}")
    else:
        log.info(f"Using the policy that was saved in {place}")
    return found


def _named_checkpoint(run: Path, name: str) -> Path:
    for path in (expanded(name), run / name, run / "checkpoints" / name):
        if (path / MANIFEST).exists():
            return path
    choices = ["best", "latest", *sorted(path.name for path in run.glob("checkpoints/step-*"))]
    raise InputError(f"There is no checkpoint '{name}'.{suggest(name, choices)}")
