"""A linear layer by BLAS, which suits wide layers and any CPU."""

import ctypes

import numpy as np
from numba.extending import get_cython_function_address
from numpy import ndarray

from corral.fused.jit import subkernel
from corral.fused.native import ADDRESS, address_of, c_function

_sgemm = c_function(
    "sgemm", get_cython_function_address("scipy.linalg.cython_blas", "sgemm"), None, *[ADDRESS] * 13
)
_AS_IT_IS, _TRANSPOSED = b"NT"
_ZERO, _ONE = np.array([0, 1], np.float32).view(np.int32).tolist()


def new_room() -> ndarray:
    """For BLAS's arguments, since Fortran takes each by its address."""
    return np.zeros(10, ctypes.c_int)


@subkernel
def forward(
    outputs: ndarray, weight: ndarray, bias: ndarray, inputs: ndarray, lanes: int, room: ndarray
) -> None:
    for feature in range(len(bias)):
        values = outputs[feature * lanes :]
        for lane in range(lanes):
            values[lane] = bias[feature]
    width = len(inputs) // lanes
    _multiply(
        outputs, (len(bias), lanes, width), weight, (_AS_IT_IS, width), inputs, (_AS_IT_IS, lanes), _ONE, room
    )


@subkernel
def to_inputs(by_inputs: ndarray, weight: ndarray, by_outputs: ndarray, lanes: int, room: ndarray) -> None:
    width = len(by_inputs) // lanes
    shape = width, lanes, len(weight) // width
    _multiply(by_inputs, shape, weight, (_TRANSPOSED, width), by_outputs, (_AS_IT_IS, lanes), _ZERO, room)


@subkernel
def add_weight_gradient(
    gradient: ndarray, by_outputs: ndarray, inputs: ndarray, lanes: int, rows: int, room: ndarray
) -> None:
    shape = len(by_outputs) // lanes, len(inputs) // lanes, rows
    _multiply(gradient, shape, by_outputs, (_AS_IT_IS, lanes), inputs, (_TRANSPOSED, lanes), _ONE, room)


@subkernel
def _multiply(
    result: ndarray,
    shape: tuple[int, int, int],
    left: ndarray,
    left_layout: tuple[int, int],
    right: ndarray,
    right_layout: tuple[int, int],
    kept: int,
    room: ndarray,
) -> None:
    """result = kept * result + left @ right. A layout says if it is transposed, and the length of its rows.

    BLAS reads matrices by columns, so it is asked for the transpose: right @ left.
    """
    rows, columns, depth = shape
    room[0], room[1], room[2], room[3], room[4] = right_layout[0], left_layout[0], columns, rows, depth
    room[5], room[6], room[7], room[8] = _ONE, right_layout[1], left_layout[1], kept
    at = address_of(room)
    _sgemm(
        at, at + 4, at + 8, at + 12, at + 16, at + 20,
        address_of(right), at + 24, address_of(left), at + 28, at + 32, address_of(result), at + 8,
    )  # fmt: skip
