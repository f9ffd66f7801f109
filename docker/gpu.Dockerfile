# From the repository's root: docker build -f docker/gpu.Dockerfile -t boxwright:gpu .
# 26.07 has Triton 2.71, Python 3.12, CUDA 13.3 and TensorRT 11.1.0.106.
FROM nvcr.io/nvidia/tritonserver:26.07-py3

# pip cannot replace the packages that the distribution installed. The base has virtualenv, but no venv.
RUN python3 -m virtualenv /opt/boxwright
ENV PATH=/opt/boxwright/bin:$PATH
# The base's value puts DALI's own NumPy before ours.
ENV PYTHONPATH=""

# `serve` compiles a small library for Triton.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*

# The base has TensorRT's libraries but not its Python API, which must be of the same version.
RUN python3 -m pip install --no-cache-dir --no-deps \
    tensorrt-cu13==11.1.0.106 tensorrt-cu13-bindings==11.1.0.106

RUN --mount=target=/source \
    python3 -m pip install --no-cache-dir --constraint /source/requirements/dev.txt '/source[backend,cuda]'

RUN boxwright install-backend /opt/tritonserver/backends
RUN install -d -o 1000 -g 1000 /models /cache

USER 1000:1000
# ONNX Runtime would otherwise report to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
# Video brings NVDEC's library into the container.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV BOXWRIGHT_CACHE_DIR=/cache
EXPOSE 8000 8001 8002
# A first start builds the engines. `serve` gives up by itself on one that hangs.
HEALTHCHECK --interval=30s --timeout=20s --start-period=24h CMD ["boxwright", "probe", "--repo", "/models"]
# NVIDIA's script sets up forward compatibility with an older driver, and then becomes the command.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "boxwright"]
CMD ["serve", "--repo", "/models", "--host", "0.0.0.0"]
