# Targets: slim (gateway, cache service and CLI; the default), worker (CUDA), worker-cpu, and
# worker-vllm (a worker that serves through vLLM, with the plug-in that the chart copies into vLLM's
# own image).
# BASE is a Debian image with Python 3.11 or later. For `worker` it needs Python's headers too.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/prefixgate/bin:$PATH
RUN python3 -m venv /opt/prefixgate

FROM build AS build-slim
COPY . /src
RUN pip install --constraint /src/constraints.txt '/src[gateway,cache-service]'

FROM build AS build-worker-vllm
COPY . /src
RUN pip install --constraint /src/constraints.txt '/src[vllm-worker]'

FROM build AS build-worker
# The default index has torch's CUDA build, which also runs on a CPU. PyTorch's own indexes have
# one for CPUs alone, several GB smaller, and those for other CUDA versions.
ARG TORCH_INDEX=
# Before the source, so that an edit does not download torch again.
COPY constraints.txt /src/
RUN pip install --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . /src
RUN pip install --constraint /src/constraints.txt '/src[worker,vllm-worker]'

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-log-init prefixgate \
    && install -d -o prefixgate -g prefixgate /cache \
    && install -d -o prefixgate -g prefixgate -m 700 /state /store
# Only /cache, /state, /store and /tmp are written to, so the root file system can be read-only.
ENV PATH=/opt/prefixgate/bin:$PATH HF_HOME=/cache PREFIXGATE_HOST=0.0.0.0
# For platforms that assign a user id: torch asks for its name, which /etc/passwd then lacks.
ENV HOME=/tmp USER=prefixgate
ENTRYPOINT ["prefixgate"]

FROM runtime AS worker-cpu
# A worker compiles its kernels at start, for the processor that it finds. So does Triton.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-worker /opt/prefixgate /opt/prefixgate
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50053 9093
CMD ["worker"]

FROM worker-cpu AS worker
ENV TRITON_CACHE_DIR=/tmp/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here and leaves the linker's cache alone. Triton looks in that cache for
# libcuda, and then on this path. TRITON_LIBCUDA_PATH would hide the cache, which other hosts use.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS worker-vllm
COPY --from=build-worker-vllm /opt/prefixgate /opt/prefixgate
USER 10001:10001
EXPOSE 50053 9093
CMD ["worker"]

FROM runtime AS slim
COPY --from=build-slim /opt/prefixgate /opt/prefixgate
USER 10001:10001
EXPOSE 50051 8000 9091 50052 9092
CMD ["--help"]
