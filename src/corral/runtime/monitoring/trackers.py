"""Copies of the metrics for TensorBoard and Weights & Biases."""

from numbers import Real
from typing import Any

from corral.core.config import LogConfig
from corral.core.errors import InputError, require_extra
from corral.core.log import log
from corral.core.protocols import Metrics
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.run import Run, RunFolder


class TensorBoard(Callback):
    def on_start(self, run: Run, algorithm: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed run logged after its last checkpoint.
        first_step = algorithm.steps + 1
        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=first_step, flush_secs=10)

    def on_log(self, row: Metrics) -> None:
        for name, value in _numbers(row).items():
            self._writer.add_scalar(name, value, row["steps"])

    def on_end(self) -> None:
        self._writer.close()


class WeightsAndBiases(Callback):
    def on_start(self, run: Run, algorithm: Any) -> None:
        import wandb

        self._defined: set[str] = set()
        self._is_borrowed = wandb.run is not None
        if wandb.run is not None:
            self._run = wandb.run
            self._run.config.update({"corral": algorithm.config.to_dict()}, allow_val_change=True)
            log.info("Logging to the Weights & Biases run that is already active, in its own project")
            return
        try:
            self._run = wandb.init(
                project=algorithm.config.log.wandb_project,
                name=algorithm.config.label(),
                id=RunFolder(run).record()["id"],
                resume="allow",
                dir=run.path,
                config=algorithm.config.to_dict(),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {error}\n"
                "Run `wandb login`, or set WANDB_MODE=offline, or set log.wandb=false."
            ) from error

    def on_log(self, row: Metrics) -> None:
        numbers = _numbers(row)
        # Plot against `steps`: wandb's own step may only rise, and a resumed run can go back to a checkpoint.
        for name in numbers.keys() - self._defined - {"steps"}:
            self._run.define_metric(name, step_metric="steps")
        self._defined.update(numbers)
        self._run.log(numbers)

    def on_end(self) -> None:
        if not self._is_borrowed:
            self._run.finish()


def trackers(config: LogConfig) -> list[Callback]:
    wanted: list[Callback] = []
    for name, tracker in (("tensorboard", TensorBoard), ("wandb", WeightsAndBiases)):
        if getattr(config, name):
            require_extra(name, f"log.{name}")
            wanted.append(tracker())
    return wanted


def _numbers(row: Metrics) -> dict[str, float]:
    return {name: float(value) for name, value in row.items() if isinstance(value, Real)}
