# Llama 3 405B. Sized for v5p:512.
extends: llama3-8b
run: {dir: runs/llama3-405b, steps: 1200000}
model: {layers: 126, d_model: 16384, heads: 128, mlp_dim: 53248}
data: {batch_size: 512}
optimizer: {lr: 8e-5, min_lr: 8e-7, warmup_steps: 8000}
