# AMD GPUs. ROCm comes from the base image, which must suit the nodes' driver.
#   docker build --file docker/rocm.Dockerfile --tag meshrun-rocm .
# The image holds only the dependencies: each launch brings its own snapshot of meshrun.
ARG BASE=rocm/dev-ubuntu-24.04:7.2.4-complete
FROM $BASE
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
COPY pyproject.toml constraints.txt /tmp/meshrun/
RUN cd /tmp/meshrun && pip install --no-cache-dir uv && uv pip install --no-cache --compile-bytecode \
    --requirement pyproject.toml --extra quantise --extra s3 --extra tensorboard --extra wandb \
    --constraint constraints.txt "jax[rocm7-local]"
