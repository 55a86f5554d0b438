run:
  dir: run
  seed: 0
  steps: 2
  branch_from: null
model:
  family: llama
  layers: 2
  d_model: 4
  heads: 2
  kv_heads: 2
  head_dim: 2
  mlp_dim: 4
  vocab_size: 19
  tie_embeddings: false
  dropout: 0.1
  sliding_window: null
  norm_eps: 1.0e-05
  init_std: 0.02
  rope_theta: 10000.0
data:
  train: /data/text.txt
  eval: null
  tokenizer: chars
  eos_token: null
  seq_len: 8
  batch_size: 8
  cache: null
  skip_batches: []
task:
  name: pretrain
optimizer:
  name: adamw
  lr: 0.1
  min_lr: 0.01
  schedule: cosine
  warmup_steps: 0
  decay_steps: 5
  cooldown: 0.2
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  clip_norm: 1.0
step:
  precision: auto
  microbatches: 1
  interleave: null
  remat: none
  shard_optimizer: false
  offload_optimizer: false
  scan: null
  attention: auto
mesh:
  data: 1
  stage: 1
  fsdp: -1
  expert: 1
  context: 1
  tensor: 1
checkpoint:
  every: 500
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
  every: 500
  batches: null
log:
  every: 1
