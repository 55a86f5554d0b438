# Muon, QK norm and a long decay, at any size: all else follows `model.layers`. It needs no download.
run: {dir: runs/speedrun}
model: {family: llama, layers: 3, qk_norm: true}
scaling: {layers: 2, d_model: 64, head_dim: 32, tokens: 1M, batch_size: 8, seq_len: 128, lr: 7e-3}
data: {train: python-stdlib, eval: 0.02, tokenizer: bytes, seq_len: 128}
optimizer: {name: muon, schedule: wsd, warmup: 2%, cooldown: 0.7, min_lr: 0}
