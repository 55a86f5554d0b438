run: {dir: runs/first, steps: 400}    # the same command resumes it
model: {family: llama, layers: 4, d_model: 128, heads: 4}
data:
  train: python-stdlib                # or files, such as texts/*.jsonl with {"text": "..."} on each line
  eval: 0.01                          # held out
  tokenizer: bytes                    # or a Hugging Face name
  seq_len: 128
  batch_size: 16                      # rows, over all devices
optimizer: {name: adamw, lr: 3e-3, warmup_steps: 40}
mesh: {fsdp: -1}                      # every device; or such as {data: 2, fsdp: 2, tensor: 2}
checkpoint: {every: 200}
