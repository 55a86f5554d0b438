# nanoGPT's character-level GPT-2 for a CPU. Set `data.train` to a text file; its last tenth is held out.
run: {dir: runs/shakespeare-char, steps: 2000}
model: {family: gpt2, layers: 4, d_model: 128, heads: 4, init_std: 0.05} # The usual 0.02 suits widths near 1,000.
data: {eval: 0.1, tokenizer: chars, seq_len: 64, batch_size: 12}
optimizer: {lr: 1e-3, warmup_steps: 100, betas: [0.9, 0.99]}
checkpoint: {every: 1000}
eval: {every: 500}
log: {every: 50}
