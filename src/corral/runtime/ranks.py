"""Working as one of several processes under torchrun. With one process, each call here simply does its work.

All ranks must make the same calls in the same order. An exception on one rank is raised on all of them.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from corral.core.errors import CorralError, Diverged, InputError, describe
from corral.core.log import log

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")

# A rank may wait out another's long generation. A rank that has died is noticed at once anyway.
_TIMEOUT = timedelta(hours=12)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def is_leader() -> bool:
    return rank() == 0


def join() -> None:
    """Connect to the other ranks, once. From here on the ranks other than the leader log only errors."""
    if world_size() == 1:
        return
    import torch
    from torch import distributed

    if distributed.is_initialized():
        return
    if torch.cuda.is_available():  # A launcher may show each rank only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    atexit.register(distributed.destroy_process_group)
    if not is_leader():
        log.setLevel(logging.ERROR)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_die_with_launcher, args=(os.getppid(),), daemon=True).start()


def require_own_gpu(device: "torch.device") -> None:
    """NCCL cannot join two ranks on one GPU, and would only say so at the first update."""
    import torch

    if world_size() > 1 and device.type == "cuda":
        refuse_shared_gpus(gather(lambda: str(torch.cuda.get_device_properties(device).uuid)))


def refuse_shared_gpus(gpus: Sequence[str]) -> None:
    """`gpus` identifies the GPU of each rank."""
    if sharing := [str(index) for index, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
        raise InputError(
            f"Ranks {', '.join(sharing)} have no GPU of their own. Use device=auto with --nproc-per-node "
            "at most the number of GPUs, or use device=cpu."
        )


def gather(work: Callable[[], Result]) -> list[Result]:
    """What `work` returns on each rank."""
    if world_size() == 1:
        return [work()]
    from torch import distributed

    join()
    outcomes: list[Any] = [None] * world_size()
    try:
        result = work()
    except Exception as error:
        distributed.all_gather_object(outcomes, (None, _portable(error)))
        raise
    distributed.all_gather_object(outcomes, (result, None))
    if failures := [failure for _, failure in outcomes if failure]:
        raise failures[0]
    return [result for result, _ in outcomes]


def on_leader(work: Callable[[], Result]) -> Result:
    """Only the leader does `work`, and every rank gets the result."""
    results: list[Any] = gather(lambda: work() if is_leader() else None)
    return results[0]


def on_each(work: Callable[[], Result]) -> Result:
    """Each rank keeps its own result, but none goes on if one fails."""
    results: list[Result] = []
    gather(lambda: results.append(work()))
    return results[0]


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    return items[len(items) * rank() // world_size() : len(items) * (rank() + 1) // world_size()]


def share(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """`work(items)`, with each rank doing its share."""
    return [result for results in gather(lambda: work(own_share(items))) for result in results]


def all_reduce(tensors: Iterable["Tensor"]) -> None:
    """Replace each tensor by its sum over the ranks."""
    if world_size() > 1:
        from torch import distributed

        reductions = [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]
        for reduction in reductions:
            reduction.wait()


def _portable(error: Exception) -> CorralError:
    """The error for the other ranks. Not every exception can be pickled."""
    kind = next((kind for kind in (InputError, Diverged) if isinstance(error, kind)), CorralError)
    return kind(f"On rank {rank()}: {error if isinstance(error, CorralError) else describe(error)}")


def _die_with_launcher(launcher: int) -> None:
    """torchrun's workers outlive a `kill -9` of torchrun, and would keep the run locked."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)
