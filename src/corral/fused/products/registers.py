"""Machine code, as LLVM's vector instructions, for the two loops that a compiler does not find by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_FLOAT, _INDEX, _INTEGER = ir.FloatType(), ir.IntType(32), ir.IntType(64)
SQUARE = 8
"""The side of the blocks that `transpose_square` takes."""


def tile(height: int, vectors: int, lanes: int, is_partial: bool = False) -> Any:
    """An intrinsic that multiplies out one tile of a `tiles.Product`, given its first row and column.

    The tile is `height` rows of `vectors` registers, which hold the sums until they are whole. A tile that
    juts out below the matrix repeats its last row. Only a partial one, of one vector, may jut out sideways.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields, top, left = arguments
        product = dict(zip(signature.args[0].fields, cgutils.unpack_tuple(builder, fields), strict=True))
        code = _Vectors(builder, lanes)
        last_row = builder.sub(product["rows"], _INTEGER(1))
        rows = [code.least(builder.add(top, _INTEGER(offset)), last_row) for offset in range(height)]
        columns = [builder.add(left, _INTEGER(vector * lanes)) for vector in range(vectors)]
        places = [(row, column) for row in range(height) for column in range(vectors)]

        sums = {place: cgutils.alloca_once_value(builder, code.zeros) for place in places}
        with builder.if_then(builder.icmp_signed("!=", product["bias"], _INTEGER(0))):
            for row, column in places:
                builder.store(code.repeated(code.at(product["bias"], rows[row])), sums[row, column])

        with cgutils.for_range(builder, product["depth"]) as loop:
            right_row = builder.mul(loop.index, product["right_row_step"])
            left_column = builder.mul(loop.index, product["left_column_step"])
            rights = [code.load(code.at(product["right"], right_row, column)) for column in columns]
            for row in range(height):
                left_row = builder.mul(rows[row], product["left_row_step"])
                factor = code.repeated(code.at(product["left"], left_row, left_column))
                for column in range(vectors):
                    total = code.multiply_add(factor, rights[column], builder.load(sums[row, column]))
                    builder.store(total, sums[row, column])

        mask = code.first_lanes(builder.sub(product["columns"], left)) if is_partial else None
        results = {
            (row, column): code.at(
                product["result"], builder.mul(rows[row], product["columns"]), columns[column]
            )
            for row, column in places
        }
        with builder.if_then(builder.icmp_signed("!=", product["adds"], _INTEGER(0))):
            for place in places:
                builder.store(
                    builder.fadd(builder.load(sums[place]), code.load(results[place], mask)), sums[place]
                )
        for place in places:
            code.store(builder.load(sums[place]), results[place], mask)
        return context.get_dummy_value()

    def multiply_tile(typing: Any, product: Any, row: Any, column: Any) -> Any:
        return types.void(product, types.int64, types.int64), generate

    return intrinsic(multiply_tile)


@intrinsic  # type: ignore[untyped-decorator]
def transpose_square(typing: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Each matrix is given by the address of its corner, and the floats from one row to the next."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, target_step, source, source_step = arguments
        code, indices = _Vectors(builder, SQUARE), range(SQUARE)
        rows = [code.load(code.at(source, builder.mul(_INTEGER(row), source_step))) for row in indices]
        for size in 4, 2, 1:  # Swap the blocks on either side of the diagonal, in ever smaller squares.
            upper = [SQUARE + lane - size if lane & size else lane for lane in indices]
            lower = [SQUARE + lane if lane & size else lane + size for lane in indices]
            for row in (row for row in indices if not row & size):
                pair = rows[row], rows[row + size]
                rows[row], rows[row + size] = code.shuffle(*pair, upper), code.shuffle(*pair, lower)
        for row in indices:
            code.store(rows[row], code.at(target, builder.mul(_INTEGER(row), target_step)))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


class _Vectors:
    """Writes instructions on vectors of `lanes` floats."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self._builder, self._lanes = builder, lanes
        self._kind = ir.VectorType(_FLOAT, lanes)
        self.zeros = self._kind([0.0] * lanes)

    def at(self, address: Any, *offsets: Any) -> Any:
        pointer = self._builder.inttoptr(address, _FLOAT.as_pointer())
        for offset in offsets:
            pointer = self._builder.gep(pointer, [offset])
        return pointer

    def least(self, one: Any, other: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed("<", one, other), one, other)

    def repeated(self, pointer: Any) -> Any:
        """That float in every lane."""
        return self._spread(self._builder.load(pointer))

    def first_lanes(self, count: Any) -> Any:
        """A mask."""
        numbers = ir.VectorType(_INDEX, self._lanes)(list(range(self._lanes)))
        return self._builder.icmp_signed("<", numbers, self._spread(self._builder.trunc(count, _INDEX)))

    def shuffle(self, one: Any, other: Any, lanes: list[int]) -> Any:
        return self._builder.shuffle_vector(one, other, ir.VectorType(_INDEX, self._lanes)(lanes))

    def multiply_add(self, one: Any, other: Any, total: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{self._lanes}f32", self._kind, one, other, total)

    def load(self, pointer: Any, mask: Any = None) -> Any:
        pointer = self._builder.bitcast(pointer, self._kind.as_pointer())
        if mask is None:
            return self._builder.load(pointer, align=4)
        return self._call(
            f"llvm.masked.load.v{self._lanes}f32.p0", self._kind, pointer, _INDEX(4), mask, self.zeros
        )

    def store(self, vector: Any, pointer: Any, mask: Any = None) -> None:
        pointer = self._builder.bitcast(pointer, self._kind.as_pointer())
        if mask is None:
            self._builder.store(vector, pointer, align=4)
        else:
            self._call(
                f"llvm.masked.store.v{self._lanes}f32.p0", ir.VoidType(), vector, pointer, _INDEX(4), mask
            )

    def _spread(self, number: Any) -> Any:
        first = self._builder.insert_element(ir.VectorType(number.type, self._lanes)(None), number, _INDEX(0))
        return self.shuffle(first, first, [0] * self._lanes)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, name), arguments)
