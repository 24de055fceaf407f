# In the checkout:  docker build -f deploy/Dockerfile --target cpu -t voxmill:cpu .
#                   docker build -f deploy/Dockerfile --target cuda -t voxmill:cuda .

# Dask needs the clients' minor version of Python.
ARG PYTHON=3.15

# hmmlearn and pyjpegls have no wheels for Python 3.15. Only this stage has the compiler for them.
FROM python:${PYTHON}-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY pyproject.toml README.md LICENSE /source/
COPY voxmill /source/voxmill
RUN python -m venv /opt/voxmill && /opt/voxmill/bin/pip install --no-cache-dir '/source[s3]'

FROM python:${PYTHON}-slim AS base
COPY --from=build /source /source
COPY --from=build /opt/voxmill /opt/voxmill
ENV PATH=/opt/voxmill/bin:$PATH
RUN useradd --uid 1000 --no-create-home --home-dir /cache voxmill \
    && install -d -m 1777 /cache
# Kernels are compiled for the CPU or GPU that runs them, so they are cached and not built in.
ENV HOME=/cache USER=voxmill NUMBA_CACHE_DIR=/cache/numba CUPY_CACHE_DIR=/cache/cupy
WORKDIR /cache
CMD ["voxmill", "--help"]

FROM base AS cuda
# The extra brings CUDA's libraries, and the container runtime the driver. Or cuda12.
ARG CUDA=cuda13
RUN pip install --no-cache-dir "/source[${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000
