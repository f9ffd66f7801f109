# On the board, from the repository's root: docker build -f docker/jetson.Dockerfile -t boxwright:jetson .
# Both images match JetPack 6.1 and 6.2: Ubuntu 22.04, Python 3.10, CUDA 12.6 and TensorRT 10.3.
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0 AS jetpack
FROM nvcr.io/nvidia/tritonserver:24.08-py3-igpu

# Triton's images put DALI's own packages on this path, before ours.
ENV PYTHONPATH=""

# The base has TensorRT's libraries but not its Python API, and pip has none for JetPack 6.
COPY --from=jetpack /usr/lib/python3.10/dist-packages/tensorrt /usr/lib/python3.10/dist-packages/tensorrt

# `serve` compiles a small library for Triton.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*

# The lock gives the tested versions, except of CUDA's packages: there it has CUDA 13.
RUN --mount=target=/source --mount=type=tmpfs,target=/scratch \
    grep -vE '^(cuda|nvidia)-' /source/requirements/dev.txt > /scratch/versions.txt \
    && python3 -m pip install --no-cache-dir --constraint /scratch/versions.txt '/source[jetson]'

RUN boxwright install-backend /opt/tritonserver/backends
RUN install -d -o 1000 -g 1000 /models /cache

# The GPU's device files belong to the board's video and render groups. Only the first has a fixed number.
ARG RENDER_GID=104
RUN groupadd --non-unique --gid "$RENDER_GID" board-render \
    && usermod --append --groups video,board-render "$(id --name --user 1000)"

# With a group named here, Docker would drop the others.
USER 1000
# ONNX Runtime would otherwise report to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
ENV BOXWRIGHT_CACHE_DIR=/cache
EXPOSE 8000 8001 8002
# A first start builds the engines, slowly on a small board.
HEALTHCHECK --interval=60s --timeout=30s --start-period=24h CMD ["boxwright", "probe", "--repo", "/models"]
ENTRYPOINT ["boxwright"]
CMD ["serve", "--repo", "/models", "--host", "0.0.0.0"]
