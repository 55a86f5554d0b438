# Random weights learn by reward alone to write three digits backwards. It needs no download.
run: {dir: runs/grpo-digits, steps: 200}
model: {family: gpt2, layers: 2, d_model: 64, heads: 4, init_std: 0.1}
data:
  train: {path: "meshrun.configs.presets.digits:prompts", name: digits, field: prompt}
  eval: 0.2
  tokenizer: chars
  seq_len: 8
  batch_size: 128
task:
  name: grpo
  rewards: ["meshrun.configs.presets.digits:places", {name: exact_match, weight: 0}]
  max_tokens: 4
  record_bytes: 64
  scale_rewards: false
  beta: 0.02 # Held to its random start, it keeps trying other digits.
optimizer: {lr: 1e-3, min_lr: 3e-4, warmup_steps: 10, weight_decay: 0}
checkpoint: {every: 100}
eval: {every: 100}
log: {every: 20}
