run:
  dir: run
  seed: 0
  steps: 2
  epochs: null
  tokens: null
  branch_from: null
model:
  family: llama
  init_from: null
  lora:
    rank: 2
    alpha: 4.0
    targets:
    - q_proj
    - up_proj
    dropout: 0.1
    base: nf4
  layers: 2
  d_model: 16
  heads: 2
  kv_heads: 2
  head_dim: 8
  mlp_dim: 72
  vocab_size: 256
  tie_embeddings: true
  dropout: 0.0
  sliding_window: null
  norm_eps: 1.0e-05
  init_std: 0.02
  rope_theta: 10000.0
  rope_scaling: null
  full_attention_layers: []
  attention_bias: false
  mlp_bias: false
  max_positions: null
data:
  train: synthetic
  eval: null
  tokenizer: bytes
  eos_token: null
  chat_template: null
  seq_len: 8
  batch_size: 8
  cache: null
  skip_batches: []
task:
  name: pretrain
  beta: 0.1
  mask_rate: 0.15
  augment: []
  options: {}
optimizer:
  name: adamw
  lr: 0.05
  min_lr: 0.005
  schedule: constant
  warmup_steps: 0
  decay_steps: 2
  cooldown: 0.2
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  clip_norm: 1.0
step:
  precision: auto
  reduce_in_f32: false
  microbatches: 1
  interleave: null
  remat: none
  gather_once: null
  shard_optimizer: false
  offload_optimizer: false
  scan: null
  attention: auto
  grouped_matmul: auto
mesh:
  data: 1
  stage: 1
  fsdp: -1
  expert: 1
  context: 1
  tensor: 1
checkpoint:
  every: 200
  keep: 3
  keep_every: null
  local_dir: null
  local_every: auto
recovery:
  hang_seconds: 60.0
  spike: 0.5
  patience: 10
  max_rollbacks: 3
  check_every: 500
eval:
  every: 200
  batches: null
log:
  every: 1
  tensorboard: false
  wandb: null
  usd_per_hour: null
  profile: null
