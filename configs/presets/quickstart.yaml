# A small byte-level Llama on the source of Python's standard library. It needs no download.
run: {dir: runs/quickstart, steps: 400}
model: {family: llama, layers: 4, d_model: 128, heads: 4}
data: {train: python-stdlib, eval: 0.01, tokenizer: bytes, seq_len: 128, batch_size: 16}
optimizer: {lr: 3e-3, warmup_steps: 40}
checkpoint: {every: 200}
eval: {every: 200}
