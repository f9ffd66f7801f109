"""Runs an engine with whatever shapes each batch has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.engines.execution import Engine
from boxwright.cuda.memory import DeviceArray, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.refusal import RefusalError

Arrays = dict[str, NDArray[Any]]


class TensorContext:
    def __init__(self, stream: CudaStream, engine: Engine) -> None:
        self._stream, self._engine = stream, engine
        self._buffers = GrowingBuffers()
        self._allocator = _output_allocator(self._buffers)
        with self._engine.compiling(eager=False):
            self._context = self._engine.new_context(self._stream)
        self._scratch = DeviceArray((self._engine.engine.device_memory_size_v2,), np.uint8)
        self._context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)

    def run(self, parts: Sequence[Arrays]) -> Arrays:
        self._stream.activate()
        for name in self._engine.inputs:
            self._set_input(name, [part[name] for part in parts])
        if self._context.infer_shapes():
            raise RefusalError("tensor", "the shapes of the inputs do not agree with each other")
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self._engine.outputs}
        for name, shape in shapes.items():
            if -1 in shape:  # known only once the engine has run
                self._context.set_output_allocator(name, self._allocator)
            else:
                self._context.set_tensor_address(
                    name, self._buffers.device(name, self._size(name, shape)).pointer
                )
        self._engine.enqueue(self._context, self._stream)
        outputs = {
            name: self._fetch(name, self._allocator.shapes[name] if -1 in shape else shape)
            for name, shape in shapes.items()
        }
        self._stream.synchronize()
        return outputs

    def is_usable(self) -> bool:
        return self._stream.is_usable()

    def close(self) -> None:
        self._engine.save_kernels()

    def _set_input(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        engine = self._engine.engine
        # Triton has no scalars, so they travel with shape [1].
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:]) if len(engine.get_tensor_shape(name)) else ()
        if not self._context.set_input_shape(name, shape):
            low, _, high = (list(corner) for corner in engine.get_tensor_profile_shape(name, 0))
            raise RefusalError(
                "tensor", f"{name} has the shape {list(shape)}; the engine takes {low} to {high}"
            )
        dtype, nbytes = self._engine.dtype(name), self._size(name, shape)
        if engine.is_shape_inference_io(name):  # TensorRT reads these on the host
            host = self._buffers.pinned(name, nbytes).array[:nbytes].view(dtype)
            host[:] = np.concatenate(arrays).ravel()
            self._context.set_tensor_address(name, host.ctypes.data)
            return
        address = self._buffers.device(name, nbytes).pointer
        self._context.set_tensor_address(name, address)
        for array in arrays:
            self._stream.upload(address, array.astype(dtype, copy=False))
            address += array.size * dtype.itemsize

    def _fetch(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        nbytes = self._size(name, shape)
        host = self._buffers.pinned(name, nbytes).array[:nbytes]
        self._stream.copy(host.ctypes.data, self._buffers.device(name, nbytes).pointer, nbytes)
        return host.view(self._engine.dtype(name)).reshape(shape)

    def _size(self, name: str, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self._engine.dtype(name).itemsize


def _output_allocator(buffers: GrowingBuffers) -> Any:
    base = tensorrt_api.load_tensorrt().IOutputAllocator

    class OutputAllocator(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return buffers.device(name, size).pointer

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shapes[name] = tuple(shape)

    return OutputAllocator()
