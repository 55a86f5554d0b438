# PaLM 540B's shape and layout, in Llama blocks. Sized for v4:6144, two slices. Set `data.tokenizer`.
run: {dir: runs/palm-540b, steps: 186000}
model:
  family: llama
  layers: 118
  d_model: 18432
  heads: 48
  kv_heads: 1
  head_dim: 256
  mlp_dim: 73728
  vocab_size: 256128 # PaLM's 256,000, rounded up so that 12 shards can share the head.
  tie_embeddings: true
  init_std: 0.007
data: {seq_len: 2048, batch_size: 2048}
optimizer: {name: adafactor, lr: 1e-2, warmup_steps: 1000, weight_decay: 0.01}
step: {remat: full}
mesh: {data: 2, fsdp: -1, tensor: 12}
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
