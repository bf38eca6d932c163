# docker build -f docker/cuda.Dockerfile -t densecap3d:cuda .
# PyPI's torch brings the CUDA libraries and Triton, and the NVIDIA Container Toolkit brings the driver.
FROM python:3.11.13-slim-bookworm

# Triton builds its kernels' launchers with a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install torch==2.13.0
COPY . /tmp/densecap3d
RUN pip install "/tmp/densecap3d[wandb]" && rm -r /tmp/densecap3d

# Kernel caches go to the home folder, which stays writable under `docker run --user`.
RUN useradd --create-home --uid 1000 densecap3d && chmod 1777 /home/densecap3d \
    && install --directory --owner densecap3d /workspace
ENV HOME=/home/densecap3d USER=densecap3d
USER densecap3d
WORKDIR /workspace
CMD ["densecap3d", "doctor"]
