"""A linear layer on tiles of registers. It beats BLAS on small layers, since it repacks nothing."""

from collections.abc import Callable
from typing import NamedTuple

from numba.core.registry import cpu_target
from numpy import ndarray

from corral.fused.jit import IS_COMPILING, subkernel
from corral.fused.native import address_of
from corral.fused.products.registers import SQUARE, tile, transpose_square

# What Numba compiles for, which NUMBA_CPU_FEATURES can limit. It is part of the key of its cache.
_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
IS_SUPPORTED = IS_COMPILING and {"+avx2", "+fma"} <= _FEATURES
VECTOR = 16 if "+avx512f" in _FEATURES else 8
"""Floats in a register. `lanes` must be a multiple of it."""


class Product(NamedTuple):
    """result[rows, columns] = left[rows, depth] @ right[depth, columns], as addresses and steps in floats."""

    result: int
    rows: int
    columns: int
    depth: int
    left: int
    left_row_step: int
    left_column_step: int
    right: int
    right_row_step: int
    """A whole number of vectors."""
    bias: int
    """A number to add to each row, or the address 0."""
    adds: int
    """1 to add to what the result holds."""


def multiplier(vector: int) -> Callable[[Product], None]:
    """The loop over tiles, for registers of that many floats. AVX2 has 16 of them, and AVX-512 has 32."""
    most = 4 if vector == 16 else 3
    widest, double = tile(4, most, vector), tile(4, 2, vector)
    single, partial = tile(8, 1, vector), tile(8, 1, vector, is_partial=True)

    def multiply(product: Product) -> None:
        column = 0
        while column < product.columns:
            left = (product.columns - column) // vector
            if (
                left >= most and left != most + 1
            ):  # A single vector is the slowest, so two doubles are better.
                for row in range(0, product.rows, 4):
                    widest(product, row, column)
                column += most * vector
            elif left >= 2:
                for row in range(0, product.rows, 4):
                    double(product, row, column)
                column += 2 * vector
            else:
                for row in range(0, product.rows, 8):
                    if left:
                        single(product, row, column)
                    else:
                        partial(product, row, column)
                column += vector

    return subkernel(multiply)


_multiply = multiplier(VECTOR)


@subkernel
def forward(outputs: ndarray, weight: ndarray, bias: ndarray, inputs: ndarray, lanes: int) -> None:
    width = len(inputs) // lanes
    _multiply(
        Product(
            address_of(outputs),
            len(bias),
            lanes,
            width,
            address_of(weight),
            width,
            1,
            address_of(inputs),
            lanes,
            address_of(bias),
            0,
        )
    )


@subkernel
def to_inputs(by_inputs: ndarray, weight: ndarray, by_outputs: ndarray, lanes: int) -> None:
    width, depth = len(by_inputs) // lanes, len(by_outputs) // lanes
    _multiply(
        Product(
            address_of(by_inputs),
            width,
            lanes,
            depth,
            address_of(weight),
            1,
            width,
            address_of(by_outputs),
            lanes,
            0,
            0,
        )
    )


@subkernel
def add_weight_gradient(
    gradient: ndarray, by_outputs: ndarray, inputs: ndarray, lanes: int, rows: int, room: ndarray
) -> None:
    """Of the first `rows` lanes. It transposes the inputs, and up to `SQUARE` features more, into `room`."""
    width, height = len(inputs) // lanes, len(by_outputs) // lanes
    step = (width + VECTOR - 1) // VECTOR * VECTOR
    for feature in range(0, width, SQUARE):
        for row in range(0, rows, SQUARE):
            target, source = (
                address_of(room) + 4 * (row * step + feature),
                address_of(inputs) + 4 * (feature * lanes + row),
            )
            transpose_square(target, step, source, lanes)
    _multiply(
        Product(
            address_of(gradient),
            height,
            width,
            rows,
            address_of(by_outputs),
            lanes,
            1,
            address_of(room),
            step,
            0,
            1,
        )
    )
