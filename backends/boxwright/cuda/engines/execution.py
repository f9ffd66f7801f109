"""A loaded TensorRT engine and its execution contexts, the same for TensorRT 10, 11 and RTX."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from boxwright.cache import write_atomically
from boxwright.cuda.engines import building, tensorrt_api
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import Stream
from boxwright.manifest import Graph, Manifest, Plan
from boxwright_client.errors import BoxwrightError


class Engine:
    def __init__(self, stream: Stream, manifest: Manifest, folder: Path, step: Graph | Plan) -> None:
        self._trt = tensorrt_api.load_tensorrt()
        self._stream = stream
        plan = folder / step.file
        self._kernel_file: Path | None = None
        if isinstance(step, Graph):
            max_batch = building.batch_limit(manifest, step)
            plan, self._kernel_file = building.ensure_engine(plan, max_batch, manifest.builder, stream.gpu)
        self.engine = building.load_engine(plan, manifest.builder)
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [
            name for name in names if self.engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
        ]
        self.outputs = [name for name in names if name not in self.inputs]
        # Contexts run one at a time on one stream, so they can share their working memory.
        self._scratch = DeviceArray((self.engine.device_memory_size_v2,), np.uint8)
        self._config: Any = None
        self._kernels: Any = None

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(self._trt.nptype(self.engine.get_tensor_dtype(name)))

    @contextmanager
    def compiling(self, eager: bool) -> Iterator[None]:
        """Contexts are made, and first run, in here: TensorRT-RTX compiles kernels then, and they are saved.

        `eager` compiles kernels for each new shape at once, where the default does so in the background.
        """
        if not tensorrt_api.is_rtx():
            yield
            return
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(
            self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if eager:
            strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._kernels = self._config.create_runtime_cache()
        with ExitStack() as stack:
            is_warm = self._load_kernels()
            if self._kernel_file and not is_warm:
                # Instances start together: one compiles, and the rest wait for its result.
                with suppress(OSError):  # a read-only cache still serves
                    stack.enter_context(FileLock(self._kernel_file.with_name("compile.lock")))
                is_warm = self._load_kernels()
            self._config.set_runtime_cache(self._kernels)
            yield
            if not is_warm:
                self.save_kernels()

    def save_kernels(self) -> None:
        if self._kernel_file and self._kernels:
            with suppress(OSError):
                write_atomically(self._kernel_file, bytes(self._kernels.serialize()))

    def new_context(self) -> Any:
        context = self.engine.create_execution_context(
            self._config or self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if context is None:
            raise BoxwrightError(
                f"{tensorrt_api.version()} cannot run this engine on {self._stream.gpu.name}"
            )
        context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)
        return context

    def enqueue(self, context: Any) -> None:
        if not context.execute_async_v3(self._stream.handle):
            raise BoxwrightError(f"{tensorrt_api.version()} failed to run the engine; see its log")

    def _load_kernels(self) -> bool:
        saved = self._kernel_file
        return bool(saved and saved.is_file() and self._kernels.deserialize(saved.read_bytes()))
