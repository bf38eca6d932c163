# docker build -f docker/cpu.Dockerfile -t densecap3d:cpu .
FROM python:3.11.13-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /tmp/densecap3d
RUN pip install "/tmp/densecap3d[wandb]" && rm -r /tmp/densecap3d

# Kernel caches go to the home folder, which stays writable under `docker run --user`.
RUN useradd --create-home --uid 1000 densecap3d && chmod 1777 /home/densecap3d \
    && install --directory --owner densecap3d /workspace
ENV HOME=/home/densecap3d USER=densecap3d
USER densecap3d
WORKDIR /workspace
CMD ["densecap3d", "doctor"]
