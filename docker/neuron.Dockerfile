# AWS Trainium. BASE is AWS's jax-training-neuronx image of Neuron 2.34 or later, with Python 3.12 or later.
#   docker build --file docker/neuron.Dockerfile --build-arg BASE=IMAGE --tag meshrun-neuron .
# The image holds only the dependencies: each launch brings its own snapshot of meshrun.
ARG BASE
FROM $BASE
COPY pyproject.toml /tmp/meshrun/
# Neuron's plug-in works only with the JAX that it came with.
RUN cd /tmp/meshrun && python3 -m pip install --no-cache-dir uv \
    && python3 -m pip freeze | grep -E '^(jax|jaxlib)==' >constraints.txt \
    && python3 -m uv pip install --python "$(command -v python3)" --no-cache --compile-bytecode \
       --requirement pyproject.toml --extra quantise --extra s3 --extra tensorboard --extra wandb \
       --constraint constraints.txt
