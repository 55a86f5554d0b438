# DeepSeek-V3, without its layer that predicts a second token. Sized for h100:1024.
run: {dir: runs/deepseek-v3, steps: 500000}
model:
  family: deepseek_v3
  bias_rate: 0.001
  layers: 61
  d_model: 7168
  heads: 128
  head_dim: 192
  rope_head_dim: 64
  query_rank: 1536
  kv_rank: 512
  dense_layers: 3
  dense_mlp_dim: 18432
  mlp_dim: 2048
  experts: 256
  experts_per_token: 8
  expert_groups: 8
  groups_per_token: 4
  gate_scale: 2.5
  vocab_size: 129280
  norm_eps: 1e-6
  init_std: 0.006
data: {tokenizer: deepseek-ai/DeepSeek-V3, seq_len: 4096, batch_size: 2048}
optimizer: {lr: 2.2e-4, warmup_steps: 2000}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
