# Llama 3 8B on rows of 131,072 tokens. Sized for v6e:256.
extends: llama3-8b
run: {dir: runs/llama3-8b-128k}
data: {seq_len: 131072, batch_size: 16}
