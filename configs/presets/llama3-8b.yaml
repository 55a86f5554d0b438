# Llama 3 8B. Sized for v6e:256. Its tokenizer is gated: accept the licence and set `HF_TOKEN`.
run: {dir: runs/llama3-8b, steps: 500000}
model:
  family: llama
  layers: 32
  d_model: 4096
  heads: 32
  kv_heads: 8
  mlp_dim: 14336
  vocab_size: 128256
  rope_theta: 500000
data: {tokenizer: meta-llama/Llama-3.1-8B, seq_len: 8192, batch_size: 256}
optimizer: {lr: 3e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
