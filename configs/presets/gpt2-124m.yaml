# GPT-2 small, on 10 billion tokens in batches of half a million.
run: {dir: runs/gpt2-124m, steps: 19073}
model: {family: gpt2, layers: 12, d_model: 768, heads: 12, vocab_size: 50257}
data: {tokenizer: openai-community/gpt2, seq_len: 1024, batch_size: 512}
optimizer: {lr: 6e-4, warmup_steps: 700}
step: {microbatches: 8}
checkpoint: {every: 10m}
eval: {every: 1000, batches: 20}
