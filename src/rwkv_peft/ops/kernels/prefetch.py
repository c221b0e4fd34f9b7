"""Starts data on its way into the L2 cache, for kernels that would otherwise wait for memory."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

# Elements between two requests: 64 bytes of 16-bit values.
_LINE = tl.constexpr(32)
# Chunks of one head between a program and the one that it fetches for. At 256 the cache overflows.
_AHEAD = tl.constexpr(96)


@triton.constexpr_function
def _cache_has_room() -> bool:
    """The chunks fetched ahead take up to 10 MB. An H100's cache has 50, and an RTX 3090's 6."""
    return bool(is_cuda() and cuda_capability_geq(9) and not cuda_capability_geq(10))


@triton.jit
def _request(tensors: tl.tuple, offsets: tl.tensor) -> None:
    for i in tl.static_range(len(tensors)):
        if is_cuda():
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
                "=r,l",
                [tensors[i] + offsets],
                tl.int32,
                is_pure=False,
                pack=1,
            )


@triton.jit
def prefetch_rows(
    tensors: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    stride: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A [ROWS, WIDTH] tile of each tensor. `count` rows exist, at least one."""
    LINES: tl.constexpr = max(WIDTH // _LINE, 1)
    line = tl.arange(0, ROWS * LINES)
    row = tl.minimum(line // LINES, count - 1)
    _request(tensors, first + (row * stride + line % LINES * _LINE))


@triton.jit
def prefetch_next_chunk(
    activations: tl.tuple,
    matrices: tl.tuple,
    place: tl.tensor,
    cell: tl.tensor,
    count: tl.tensor,
    H: int,
    S: tl.tuple,
) -> None:
    """For a walk: the chunk at `place` and `cell`, if its `count` of tokens is positive.

    Activations are [places, N], a place being one head of one token. Matrices are [cells, C, C].
    """
    if _cache_has_room() and count > 0:
        prefetch_rows(activations, place * S.N, count, H * S.N, S.C, S.N)
        prefetch_rows(matrices, cell * S.C * S.C, S.C, S.C, S.C, S.C)


@triton.jit
def prefetch_for_later_program(
    activations: tl.tuple,
    matrices: tl.tuple,
    start: tl.tensor,
    layout: tl.tuple,
    S: tl.tuple,
    BLOCKS: tl.constexpr = 1,
) -> None:
    """For grids with BLOCKS programs to each chunk and head, this one's chunk being at `start`.

    The programs of a chunk share out a later one in unbroken pieces, whichever heads they hold.
    """
    if _cache_has_room() and S.C == S.N:
        bounds, documents, length, H = layout
        tokens = length.to(tl.int64) * (documents if bounds is None else 1)
        PIECE: tl.constexpr = S.N * S.N // BLOCKS
        line, program = tl.arange(0, PIECE // _LINE) * _LINE, tl.program_id(0)
        first = start * H * S.N + (program % (H * BLOCKS) + _AHEAD * BLOCKS) * PIECE
        _request(activations, tl.minimum(first + line, tokens * H * S.N - 1))
        later = tl.minimum(program + _AHEAD * BLOCKS, tl.num_programs(0) - 1)
        _request(matrices, later.to(tl.int64) * PIECE + line)
