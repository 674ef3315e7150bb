"""A dry run: trying what validation cannot see, such as whether the env exists. Imports stay late."""

from contextlib import closing

from corral.algorithms.ppo.config import PPOConfig
from corral.control.config.base import ControlConfig
from corral.core import references, registry
from corral.core.config import RunConfig, WorkersConfig
from corral.core.errors import exits_as_failures, require_extra
from corral.language.config.base import LanguageConfig
from corral.runtime.monitoring.callbacks import named_callback
from corral.scoring import training_evaluator


def check(config: RunConfig) -> None:
    if references.is_code(config.algorithm):
        registry.algorithm_for(config)
    for call in config.log.callbacks:
        named_callback(call)
    if isinstance(config, ControlConfig):
        _check_control(config)
    elif isinstance(config, LanguageConfig):
        _check_language(config)


@exits_as_failures()
def check_before_warm_start(config: RunConfig) -> None:
    """So that bad input shows before the warm start, and not after it. Unlike a dry run, this downloads."""
    registry.require_extra_of("language")
    from corral.language.task import check_warm_start

    assert isinstance(config, LanguageConfig)
    check_warm_start(config)


def _check_control(config: ControlConfig) -> None:
    if config.workers.backend == "ray":
        require_extra("ray", "workers.backend=ray")
    if not _envs_show_all(config):
        with closing(config.replace(workers=WorkersConfig()).build()) as algorithm:
            training_evaluator(config, algorithm)


def _envs_show_all(config: ControlConfig) -> bool:
    """Whether starting the envs is check enough. It is quicker than building the whole algorithm."""
    from corral.control.envs.base import AgentSpec
    from corral.control.envs.compiled.choice import has_twin
    from corral.control.envs.make import Maker, as_python, training_maker_for
    from corral.control.envs.teams.make import any_maker_for

    # For any other algorithm, only building shows whether the spaces suit it, and its buffer fits.
    if config.algorithm not in ("ppo", "a3c") or config.device not in ("auto", "cpu"):
        return False
    if (
        config.changed_keys("cuda_graphs", "init_from")
        or config.eval.changed_keys("logs", "env")
        or config.log.info
        or config.env.schedule
    ):
        return False
    if config.model.network or config.model.image_keys_set():
        return False
    # Where auto cannot use a twin it uses the real env, so checking that one spares the wait for Numba.
    is_optional = config.env.compiled == "auto" and has_twin(config.env.id)
    env = as_python(config.env) if is_optional else config.env
    make: Maker = training_maker_for(config)
    if isinstance(config, PPOConfig):
        if config.team_keys_set():
            return False
        make = any_maker_for(config, with_state=False)
    with closing(make(env, config.env.num_envs, config.seed)) as envs:
        return isinstance(envs.spec, AgentSpec) and not envs.spec.observation_codec.images


def _check_language(config: LanguageConfig) -> None:
    registry.require_extra_of("language")
    from corral.language import dry_run

    dry_run.check(config)
