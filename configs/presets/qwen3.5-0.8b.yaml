# The text model of Qwen 3.5 0.8B. Sized for h100:8.
run: {dir: runs/qwen3.5-0.8b, steps: 100000}
model:
  family: qwen3_5
  layers: 24
  d_model: 1024
  heads: 8
  kv_heads: 2
  head_dim: 256
  linear_heads: 16
  linear_key_dim: 128
  mlp_dim: 3584
  vocab_size: 248320
  tie_embeddings: true
  rope_theta: 1e7
data: {tokenizer: Qwen/Qwen3.5-0.8B, seq_len: 4096, batch_size: 128}
optimizer: {lr: 6e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
