# Mixtral 8x7B. Sized for v5p:64.
run: {dir: runs/mixtral-8x7b, steps: 500000}
model:
  family: mixtral
  layers: 32
  d_model: 4096
  heads: 32
  kv_heads: 8
  mlp_dim: 14336
  vocab_size: 32000
  rope_theta: 1e6
  experts: 8
  experts_per_token: 2
data: {tokenizer: mistralai/Mixtral-8x7B-v0.1, seq_len: 4096, batch_size: 256}
optimizer: {lr: 3e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
