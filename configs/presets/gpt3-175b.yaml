# GPT-3's shape, with dense attention in every layer, on 300 billion tokens. Sized for v5p:512.
run: {dir: runs/gpt3-175b, steps: 95367}
model: {family: gpt2, layers: 96, d_model: 12288, heads: 96, vocab_size: 50257, init_std: 0.006}
data: {tokenizer: openai-community/gpt2, seq_len: 2048, batch_size: 1536}
optimizer: {lr: 6e-5, warmup_steps: 120}
step: {remat: full}
mesh: auto
checkpoint: {every: 30m}
eval: {every: 1000, batches: 4}
