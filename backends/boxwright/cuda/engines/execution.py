"""A loaded TensorRT engine and its execution contexts, the same for TensorRT 10, 11 and RTX."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from boxwright import progress
from boxwright.cache import write_atomically
from boxwright.cuda.engines import plans, tensorrt_api
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import BuilderOptions
from boxwright_client.errors import BoxwrightError


class Engine:
    """Loaded on the calling thread's current GPU. Several streams may each have contexts of it."""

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
        """Contexts are made, and first run, in here: TensorRT-RTX compiles kernels then, and they are saved.

        `eager` compiles kernels for each new shape at once, where the default does so in the background.
        """
        with ExitStack() as lock:
            if tensorrt_api.is_rtx() and not self._config:
                self._open_kernels(eager, lock)
            yield
            # Always: a later lane may have more batch sizes, and the saved kernels may be partial or stale.
            self.save_kernels()

    def save_kernels(self) -> None:
        if self._kernel_file and self._kernels:
            with suppress(OSError):
                write_atomically(self._kernel_file, bytes(self._kernels.serialize()))

    def new_context(self, stream: CudaStream, batch: int | None = None) -> Any:
        """One that takes a batch of this size, if any does. It has no working memory yet."""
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
