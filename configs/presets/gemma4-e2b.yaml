# The text model of Gemma 4 E2B. Sized for h100:8.
run: {dir: runs/gemma4-e2b, steps: 100000}
model:
  family: gemma4
  layers: 35
  d_model: 1536
  heads: 8
  kv_heads: 1
  head_dim: 256
  mlp_dim: 6144
  full_attention_layers: [4, 9, 14, 19, 24, 29, 34]
  kv_shared_layers: 20
  wide_shared_mlp: true
  layer_input_dim: 256
  vocab_size: 262144
  logit_cap: 30
data: {tokenizer: google/gemma-4-E2B, seq_len: 4096, batch_size: 64}
optimizer: {lr: 4e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
