"""Run functions of tensors as CUDA graphs: one graph per function and shapes, in one pool."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_log = logging.getLogger(__name__)

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]

# Beyond this, shapes hardly repeat, and capturing costs more than replaying saves.
MOST_GRAPHS = 24


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Tensors


class GraphRunner:
    """Calls functions on the device: directly until `start_capturing`, then through graphs.

    The direct calls are real work and double as the warm-up, in which kernels compile and libraries
    make their workspaces. Direct calls and graphs never hold memory at the same time.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device = device
        self._stream = _capture_stream(device) if enabled and device.type == "cuda" else None
        self._capturing = False
        self._graphs: dict[Hashable, _Graph] = {}
        self._ever_seen: set[Hashable] = set()
        self._inputs: dict[Hashable, Tensor] = {}
        self._largest = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, function: Function, *arguments: Tensor | None) -> Tensors:
        """Arguments may be on the host; the first one's size ranks the call's need for memory.

        The outputs are valid until the next call, and may be among its arguments.
        """
        if self._capturing and self._stream is not None:
            signature = [None if a is None else (a.shape, a.dtype) for a in arguments]
            key = (function, *signature)
            inputs = [self._stage(position, a) for position, a in enumerate(arguments)]
            if key in self._graphs or self._add(key, function, inputs):
                graph, outputs = self._graphs[key]
                graph.replay()
                return outputs
        return self.directly(function, *arguments)

    def directly(self, function: Function, *arguments: Tensor | None) -> Tensors:
        """For a function that cannot be captured."""
        inputs = [None if a is None else _send(a, self._device) for a in arguments]
        with self._side_stream():
            return function(*inputs)

    def start_capturing(self) -> None:
        self._capturing = True

    def release(self, *, warm_up_again: bool = False) -> None:
        """Give the graphs' memory back. They are captured again when they are next needed."""
        self._capturing &= not warm_up_again
        self._inputs.clear()
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _stage(self, position: int, argument: Tensor | None) -> Tensor | None:
        """Copy to the fixed address that graphs read this argument from."""
        if argument is None:
            return None
        key = (position, argument.shape, argument.dtype)
        if key not in self._inputs:
            self._inputs[key] = argument.new_empty(argument.shape, device=self._device)
        source = argument if argument.is_cuda else argument.contiguous().pin_memory()
        return self._inputs[key].copy_(source, non_blocking=True)

    def _add(self, key: Hashable, function: Function, inputs: Sequence[Tensor | None]) -> bool:
        self._ever_seen.add(key)
        if len(self._ever_seen) > MOST_GRAPHS:
            return self._give_up(f"batches came in more than {MOST_GRAPHS} shapes")
        size = 0 if inputs[0] is None else inputs[0].numel()
        # Small graphs fit into the blocks of a large one, but not the other way round.
        if size > self._largest or not self._graphs:
            self._largest = size
            self._drop_graphs()
        first = next(iter(self._graphs.values()), None)
        pool = torch.cuda.graph_pool_handle() if first is None else first.graph.pool()
        try:
            with self._side_stream():
                self._graphs[key] = _capture(lambda: function(*inputs), pool)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        else:
            return True
        # Out here the traceback is gone, and with it the tensors of the failed pass.
        return self._give_up(reason)

    def _give_up(self, reason: str) -> bool:
        _log.warning("Going on without CUDA graphs, more slowly: %s", reason)
        self._stream = None
        self.release()
        return False

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Capture needs a stream of its own. Backward stays on this thread to share its cuBLAS."""
        if self._stream is None:
            yield
            return
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            yield
        main.wait_stream(self._stream)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all runners, because torch keeps a cuBLAS workspace for every stream."""
    return torch.cuda.Stream(device)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move to the device without waiting for the work queued there."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True).contiguous()


def _capture(work: Callable[[], Tensors], pool: "torch.cuda._POOL_HANDLE") -> _Graph:
    """Record `work` on the current stream without running it."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may keep using CUDA.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    # Collecting a dead graph now would free its memory, which a capture does not survive.
    collecting = gc.isenabled()
    gc.disable()
    try:
        outputs = work()
        graph.capture_end()
    except BaseException:
        _abandon(graph, pool)
        raise
    finally:
        if collecting:
            gc.enable()
    return _Graph(graph, outputs)


def _abandon(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
    """When CUDA rejects a capture, torch leaves its allocator and its generator capturing."""
    try:
        graph.capture_end()
    except RuntimeError:
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
            torch._C._cuda_releasePool(device, pool)
        # The end of a sound capture is what resets the generator.
        _capture(lambda: (torch.zeros(1, device=device),), torch.cuda.graph_pool_handle())
