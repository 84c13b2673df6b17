# From the repository's root:
#   docker build -f deploy/Dockerfile -t headrace:cuda .
#   docker build -f deploy/Dockerfile -t headrace:cpu --build-arg TORCH_INDEX_URL=<PyTorch's index of CPU builds> .
# The default torch brings its own CUDA 13 libraries and Triton, and also runs on CPUs.
# On a GPU it needs NVIDIA's driver 580 or later. To check one: docker run --gpus all headrace:cuda make check-cuda
ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS build
ARG TORCH_INDEX_URL=
RUN python -m venv /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH PIP_NO_CACHE_DIR=1
COPY constraints.txt /src/
RUN pip install --constraint /src/constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . /src
RUN pip install --constraint /src/constraints.txt /src pytest \
 && python -c "from headrace.ops.cpu import native; assert native.runnable_variants(), 'the kernels were not built'"

FROM python:${PYTHON}-slim-bookworm
# KubeRay's probes run bash and wget, and Triton compiles its launcher with gcc.
RUN apt-get update \
 && apt-get install -y --no-install-recommends wget gcc libc6-dev make redis-server \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home headrace \
 && install -d -o headrace /models \
 && echo 'export PATH=/opt/headrace/bin:$PATH' > /etc/profile.d/headrace.sh \
 && echo '{}' > /home/headrace/ray_bootstrap_config.yaml
COPY --from=build /opt/headrace /opt/headrace
COPY --from=build /src/tests /home/headrace/tests
COPY --from=build /src/benchmarks /home/headrace/benchmarks
COPY deploy/image.mk /home/headrace/Makefile
# ray_bootstrap_config.yaml and RAY_USAGE_STATS_ENABLED keep Ray from asking cloud metadata services and reporting.
ENV PATH=/opt/headrace/bin:$PATH HF_HOME=/models RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/headrace
EXPOSE 8000
CMD ["headrace", "serve", "--host", "0.0.0.0", "--request-log", "/dev/stdout"]
