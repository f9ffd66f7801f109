"""A loaded TensorRT engine and its execution contexts, the same for TensorRT 10, 11 and RTX."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright import progress
from boxwright.cache import write_atomically
from boxwright.cuda.engines import plans, tensorrt_api
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.memory import DeviceArray, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import BuilderOptions
from boxwright.refusal import RefusalError
from boxwright_client.errors import BoxwrightError


class Engine:
    """An engine on the calling thread's current GPU. Several streams may each have contexts of it."""

    def __init__(self, cached: CachedEngine, options: BuilderOptions) -> None:
        self._trt = tensorrt_api.load_tensorrt()
        self._kernel_file = cached.runtime_cache
        self.engine = plans.load_engine(cached.plan, options)
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [
            name for name in names if self.engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
        ]
        self.outputs = [name for name in names if name not in self.inputs]
        self._config: Any = None
        self._kernels: Any = None

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(self._trt.nptype(self.engine.get_tensor_dtype(name)))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.engine.get_tensor_shape(name))

    def working_bytes_an_image(self) -> int:
        return int(self.engine.device_memory_size_v2) // max(largest for _, largest in self._batch_ranges())

    @contextmanager
    def compiling(self, eager: bool) -> Iterator[None]:
        """Make contexts and first run them in this block. It saves the kernels that TensorRT-RTX compiles.

        `eager` compiles kernels for each new shape at once, where the default does so in the background.
        """
        with ExitStack() as lock:
            if tensorrt_api.is_rtx() and not self._config:
                self._open_kernels(eager, lock)
            yield
            # Saved every time, as a later lane may add batch sizes, and the saved kernels may be stale.
            self.save_kernels()

    def save_kernels(self) -> None:
        if self._kernel_file and self._kernels:
            with suppress(OSError):
                write_atomically(self._kernel_file, bytes(self._kernels.serialize()))

    def new_context(self, stream: CudaStream, batch: int | None = None) -> Any:
        """A context on the profile that takes this batch size, if one does. It has no working memory yet."""
        context = self.engine.create_execution_context(
            self._config or self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if context is None:
            raise BoxwrightError(f"{tensorrt_api.version()} cannot run this engine on {stream.gpu.name}")
        if batch:
            fits = [smallest <= batch <= largest for smallest, largest in self._batch_ranges()]
            if any(fits) and (profile := fits.index(True)):
                context.set_optimization_profile_async(profile, stream.handle)
        return context

    def enqueue(self, context: Any, stream: CudaStream) -> None:
        if not context.execute_async_v3(stream.handle):
            raise BoxwrightError(f"{tensorrt_api.version()} failed to run the engine; see its log")

    def _batch_ranges(self) -> list[tuple[int, int]]:
        """The smallest and the largest batch of each optimisation profile."""
        name = self.inputs[0]
        if (batch := self.shape(name)[0]) != -1:
            return [(batch, batch)]
        profiles = range(self.engine.num_optimization_profiles)
        corners = (self.engine.get_tensor_profile_shape(name, index) for index in profiles)
        return [(smallest[0], largest[0]) for smallest, _, largest in corners]

    def _open_kernels(self, eager: bool, lock: ExitStack) -> None:
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(
            self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if eager:
            strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._kernels = self._config.create_runtime_cache()
        if self._kernel_file and not self._load_kernels():
            # Instances start together: one compiles, and the rest wait for its result.
            with suppress(OSError):  # a read-only cache still serves
                lock_file = self._kernel_file.with_name("compile.lock")
                lock.enter_context(
                    progress.turn_at(lock_file, "another process to compile an engine's kernels")
                )
            self._load_kernels()
        self._config.set_runtime_cache(self._kernels)

    def _load_kernels(self) -> bool:
        saved = self._kernel_file
        return bool(saved and saved.is_file() and self._kernels.deserialize(saved.read_bytes()))


class TensorContext:
    def __init__(self, stream: CudaStream, engine: Engine) -> None:
        self._stream, self._engine = stream, engine
        self._buffers = GrowingBuffers()
        self._allocator = _output_allocator(self._buffers)
        with self._engine.compiling(eager=False):
            self._context = self._engine.new_context(self._stream)
        self._scratch = DeviceArray((self._engine.engine.device_memory_size_v2,), np.uint8)
        self._context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)

    def run(self, parts: Sequence[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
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
