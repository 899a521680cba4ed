# docker build -t causeway .                      for CPUs
# docker build -t causeway:cuda --target cuda .   for NVIDIA GPUs
# docker build -t causeway:sagemaker --target sagemaker .
ARG PYTHON=3.12

FROM python:${PYTHON}-bookworm AS build
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN python -m venv /opt/causeway \
    && pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
    && /opt/causeway/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[math]"

# PyTorch's wheels bring Triton and their own CUDA libraries. The driver is the host's.
FROM build AS build-cuda
ARG TORCH=torch
RUN /opt/causeway/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[torch]" "$TORCH"

FROM python:${PYTHON}-slim-bookworm AS runtime
RUN useradd --create-home --uid 1000 causeway
USER 1000
ENV PATH=/opt/causeway/bin:$PATH \
    CAUSEWAY_HOST=0.0.0.0
# Inference Endpoints, SageMaker and Vertex AI, and anywhere else.
EXPOSE 5000 8080 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m \
    CMD ["python", "-m", "causeway.server.probe"]
# SageMaker starts a container with the argument "serve".
ENTRYPOINT ["causeway"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles a small launcher in C for each kernel, at run time.
USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 1000
# Kubernetes and Vertex AI mount the driver in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/causeway /opt/causeway

# SageMaker calls port 8080, and mounts the model for root alone.
FROM cuda AS sagemaker
USER root
ENV PORT=8080

FROM runtime AS cpu
COPY --from=build /opt/causeway /opt/causeway
