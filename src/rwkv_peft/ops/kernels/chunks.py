"""Maps kernel programs to documents and chunks without reading `bounds` on the host.

Each document is cut into chunks from its own first token, and each chunk has a slot in the
per-chunk buffers. Document s of a packed row starts at slot bounds[s] // chunk + s, which needs no
prefix sum and leaves at most one slot unused per document. Tokens are numbered across all rows.
"""

import triton
import triton.language as tl
from torch import Tensor


def slot_count(activation: Tensor, bounds: Tensor | None, chunk: int) -> int:
    """How many slots a [B, T, ...] activation needs."""
    rows, length = activation.shape[:2]
    if bounds is None:
        return rows * -(-length // chunk)
    return length // chunk + bounds.shape[0] - 1


@triton.jit
def document_span(
    document: tl.tensor, bounds: tl.tensor, length: int, CHUNK: tl.constexpr
) -> tl.tuple:
    """A document's first token (int64), its number of tokens, and its first slot (int64)."""
    if bounds is None:
        start = document.to(tl.int64) * length
        count = length
        slot = document.to(tl.int64) * tl.cdiv(length, CHUNK)
    else:
        first = tl.load(bounds + document)
        count = tl.load(bounds + document + 1) - first
        start = first.to(tl.int64)
        slot = start // CHUNK + document
    return start, count, slot


@triton.jit
def chunk_span(
    slot: tl.tensor, bounds: tl.tensor, documents: int, length: int, CHUNK: tl.constexpr
) -> tl.tuple:
    """A slot's first token (int64) and its number of tokens, which is 0 if the slot is unused."""
    if bounds is None:
        document = slot // tl.cdiv(length, CHUNK)
    else:
        document = -1
        for base in range(0, documents, 128):
            candidate = base + tl.arange(0, 128)
            exists = candidate < documents
            first_slot = tl.load(bounds + candidate, mask=exists, other=0) // CHUNK + candidate
            document += tl.sum((exists & (first_slot <= slot)).to(tl.int32))
    start, count, first = document_span(document, bounds, length, CHUNK)
    skipped = (slot - first).to(tl.int32) * CHUNK
    return start + skipped, tl.minimum(tl.maximum(count - skipped, 0), CHUNK)
