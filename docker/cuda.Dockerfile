# NVIDIA GPUs. CUDA, cuDNN and NCCL come as wheels; the driver comes from the node.
#   docker build --file docker/cuda.Dockerfile --tag meshrun-cuda .
# The image holds only the dependencies: each launch brings its own snapshot of meshrun.
FROM python:3.12-slim
# NVIDIA_VISIBLE_DEVICES is the scheduler's to set: here it would show every GPU to a pod that asked for none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Without these NCCL falls back from InfiniBand and RoCE to TCP.
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt /tmp/meshrun/
RUN cd /tmp/meshrun && pip install --no-cache-dir uv && uv pip install --system --no-cache --compile-bytecode \
    --requirement pyproject.toml --extra cuda --extra quantise --extra s3 --extra tensorboard --extra wandb \
    --constraint constraints.txt
