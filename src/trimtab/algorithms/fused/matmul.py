"""Small float32 matrix products, written in LLVM's portable vector types.

Numba's `np.dot` needs SciPy, which takes long to import, and a BLAS call is slow to start at these sizes.
Each element is summed in order, so a result depends on neither the tiling nor the number of rows.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from trimtab.functional.jit import intrinsic, subroutine

config: Any = numba.config

# Matrices are padded to multiples of these.
ROWS, COLUMNS = 4, 16
# A tile's sums must fit in the registers, and only AVX-512 has room for more than ROWS × COLUMNS.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = 4 * COLUMNS if "+avx512f" in _FEATURES else COLUMNS


def _fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    suffix = f"v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "f32"
    signature = ir.FunctionType(a.type, [a.type] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.{suffix}")
    return builder.call(function, [a, b, c])


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c in one float32 instruction, without the licence to reorder that `fastmath` gives."""
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda context, builder, signature, arguments: _fused(builder, *arguments)


def _tile(rows: int, columns: int) -> Any:
    """An intrinsic that does `multiply` for the block of `out` at (row, column), in registers."""
    vector = ir.VectorType(ir.FloatType(), columns)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), columns), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, start, out = (
            (kind, context.make_array(kind)(context, builder, value))
            for kind, value in zip(signature.args[:4], arguments, strict=False)
        )
        row, column = arguments[4:]

        def number_at(matrix: Any, i: Any, j: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, matrix[0], matrix[1], [i, j])

        def vector_at(matrix: Any, i: Any) -> Any:
            return builder.bitcast(number_at(matrix, i, column), vector.as_pointer())

        def broadcast(number: Any) -> Any:
            lanes = builder.insert_element(vector(None), number, ir.IntType(32)(0))
            return builder.shuffle_vector(lanes, lanes, first_lane)

        indices = [builder.add(row, row.type(i)) for i in range(rows)]
        sums = [
            cgutils.alloca_once_value(builder, builder.load(vector_at(start, i), align=4)) for i in indices
        ]
        with cgutils.for_range(builder, builder.extract_value(b[1].shape, 0)) as loop:
            right = builder.load(vector_at(b, loop.index), align=4)
            for i, total in zip(indices, sums, strict=True):
                left = broadcast(builder.load(number_at(a, i, loop.index)))
                builder.store(_fused(builder, left, right, builder.load(total)), total)
        for i, total in zip(indices, sums, strict=True):
            builder.store(builder.load(total), vector_at(out, i), align=4)

    @intrinsic
    def tile(typing_context: Any, a: Any, b: Any, start: Any, out: Any, row: Any, column: Any) -> Any:
        return types.none(a, b, start, out, types.intp, types.intp), generate

    return tile


_wide_tile, _narrow_tile = _tile(ROWS, _WIDE), _tile(ROWS, COLUMNS)


@subroutine
def multiply(a: np.ndarray, b: np.ndarray, start: np.ndarray, out: np.ndarray) -> None:
    """out = start + a @ b. Only `a` may be transposed; `start` may be `out`."""
    rows, columns = out.shape
    wide = columns - columns % _WIDE
    for column in range(0, wide, _WIDE):
        for row in range(0, rows, ROWS):
            _wide_tile(a, b, start, out, row, column)
    for column in range(wide, columns, COLUMNS):
        for row in range(0, rows, ROWS):
            _narrow_tile(a, b, start, out, row, column)


@intrinsic
def view(typing_context: Any, flat: Any, offset: Any, shape: Any, strides: Any) -> Any:
    """`flat[offset:]` as a matrix; strides count numbers. It compiles faster than `as_strided`."""
    matrix, pair = types.Array(types.float32, 2, "A"), types.UniTuple(types.intp, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(flat)(context, builder, arguments[0])
        result = context.make_array(matrix)(context, builder)
        data = builder.gep(source.data, [arguments[1]])
        steps = [builder.mul(step, source.itemsize) for step in cgutils.unpack_tuple(builder, arguments[3])]
        context.populate_array(
            result, data=data, shape=arguments[2], strides=steps, itemsize=source.itemsize, meminfo=None
        )
        return result._getvalue()

    return matrix(flat, types.intp, pair, pair), generate
