# The text model of Qwen 3.5 35B-A3B. Sized for h100:32.
run: {dir: runs/qwen3.5-35b-a3b, steps: 500000}
model:
  family: qwen3_5_moe
  layers: 40
  d_model: 2048
  heads: 16
  kv_heads: 2
  head_dim: 256
  linear_heads: 32
  linear_key_heads: 16
  linear_key_dim: 128
  mlp_dim: 512
  experts: 256
  experts_per_token: 8
  vocab_size: 248320
  rope_theta: 1e7
data: {tokenizer: Qwen/Qwen3.5-35B-A3B, seq_len: 4096, batch_size: 256}
optimizer: {lr: 3e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
