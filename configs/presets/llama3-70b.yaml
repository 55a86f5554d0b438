# Llama 3 70B. Sized for v6e:256.
extends: llama3-8b
run: {dir: runs/llama3-70b}
model: {layers: 80, d_model: 8192, heads: 64, mlp_dim: 28672}
optimizer: {lr: 1.5e-4}
