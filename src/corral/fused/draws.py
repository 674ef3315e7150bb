"""Drawing from a NumPy generator in compiled code, by NumPy's own C functions, for the same numbers."""

import ctypes
from ctypes import c_bool, c_double, c_int64, c_uint64

import numpy as np
from numpy import ndarray
from numpy.random import _generator

from corral.fused.jit import subkernel
from corral.fused.native import ADDRESS, address_of, exported
from corral.fused.tasks import Task, task

_LIBRARY = _generator.__file__
_uniform = exported(_LIBRARY, "random_standard_uniform", c_double, ADDRESS)
_bounded = exported(_LIBRARY, "random_bounded_uint64", c_int64, ADDRESS, *[c_uint64] * 3, c_bool)
_fill_normal = exported(_LIBRARY, "random_standard_normal_fill_f", None, ADDRESS, ctypes.c_ssize_t, ADDRESS)


def source_of(rng: np.random.Generator) -> int:
    """What the functions here take in place of `rng`, for as long as that lives."""
    return int(rng.bit_generator.ctypes.bit_generator.value)


@subkernel
def random(source: int) -> float:
    return _uniform(source)


@subkernel
def integer(source: int, count: int) -> int:
    return _bounded(source, 0, count - 1, 0, False)


@subkernel
def fill_normal(source: int, floats: ndarray) -> None:
    _fill_normal(source, floats.size, address_of(floats))


def normal_task(rng: np.random.Generator, noise: ndarray) -> Task:
    """Fills `noise`, as `rng.standard_normal` would."""
    return _draw_normal.bind(source_of(rng), noise.reshape(-1))


@task
def _draw_normal(_: int, source: int, noise: ndarray) -> int:
    fill_normal(source, noise)
    return 0
