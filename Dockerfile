# docker build -t rlexport .                    ONNX Runtime on the CPU
# docker build -t rlexport:gpu --target gpu .   with the torch engine, for NVIDIA GPUs
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY rlexport rlexport
RUN python -m venv /opt/rlexport && /opt/rlexport/bin/pip install ".[eval,remote]" s3fs gcsfs

FROM build AS build-gpu
# The release that the GPU check is written for. Its wheel on PyPI brings the libraries of CUDA 13, and the NVIDIA
# Container Toolkit brings the driver. For another CUDA, give the index URL that pytorch.org lists for it.
ARG TORCH=2.11.0
ARG TORCH_INDEX_URL=
RUN /opt/rlexport/bin/pip install "torch==${TORCH}" ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"}

FROM python:${PYTHON}-slim AS base
RUN useradd --uid 10001 --create-home rlexport && install -d -o rlexport -g rlexport /models
ENV PATH=/opt/rlexport/bin:$PATH PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1
ENV RLEXPORT_HOST=0.0.0.0 RLEXPORT_PORT=8000
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001
WORKDIR /models
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-I", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['RLEXPORT_PORT']), timeout=4); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["rlexport"]
CMD ["serve", "/models"]

FROM base AS gpu
COPY --from=build-gpu /opt/rlexport /opt/rlexport
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RLEXPORT_ENGINE=torch RLEXPORT_DEVICE=cuda
# Newer releases of torch would compile some operators on first use, and the image has no C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1

# The last stage is the default.
FROM base AS cpu
COPY --from=build /opt/rlexport /opt/rlexport
