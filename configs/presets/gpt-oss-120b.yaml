# gpt-oss-120b. Sized for h100:128.
run: {dir: runs/gpt-oss-120b, steps: 500000}
model:
  family: gpt_oss
  layers: 36
  d_model: 2880
  heads: 64
  kv_heads: 8
  head_dim: 64
  mlp_dim: 2880
  experts: 128
  experts_per_token: 4
  vocab_size: 201088
  rope_theta: 150000
  rope_scaling: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, truncate: false}
data: {tokenizer: openai/gpt-oss-120b, seq_len: 4096, batch_size: 512}
optimizer: {lr: 3e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
