# TPUs on GKE.
#   docker build --file docker/tpu.Dockerfile --tag meshrun-tpu .
# The image holds only the dependencies: each launch brings its own snapshot of meshrun.
FROM python:3.12-slim
COPY pyproject.toml constraints.txt /tmp/meshrun/
RUN cd /tmp/meshrun && pip install --no-cache-dir uv && uv pip install --system --no-cache --compile-bytecode \
    --requirement pyproject.toml --extra tpu --extra quantise --extra s3 --extra tensorboard --extra wandb \
    --constraint constraints.txt
