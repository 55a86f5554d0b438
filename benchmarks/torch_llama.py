"""accelerator.py's Llama in Transformers, under `torch.compile`: float32 weights, bfloat16 matmuls, fused AdamW."""

import json
import sys
import time

import torch
import transformers

TINY = "--tiny" in sys.argv
LAYERS, WIDTH, HEADS, KV_HEADS, MLP, VOCAB = (
    (2, 128, 2, 1, 384, 500) if TINY else (16, 2048, 32, 8, 8192, 128256)
)
ROWS, LENGTH = (4, 128) if TINY else (8, 2048)
WARM_STEPS, TIMED_STEPS = 3, 10


def main() -> None:
    device = "cpu" if TINY else "cuda"
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=MLP,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(device):
        model, tokens = transformers.LlamaForCausalLM(config), torch.randint(VOCAB, (ROWS, LENGTH))
    adamw = torch.optim.AdamW(model.parameters(), fused=True)
    forward = torch.compile(lambda: model(tokens, labels=tokens).loss)

    def seconds_for(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            adamw.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = forward()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adamw.step()
        if not loss.isfinite():  # This also waits for the device.
            sys.exit("The loss is not finite.")
        return time.perf_counter() - began

    seconds_for(WARM_STEPS)
    speed = TIMED_STEPS * ROWS * LENGTH / seconds_for(TIMED_STEPS)
    print(
        json.dumps({"what": f"torch {torch.__version__}", "precision": "bf16", "tokens_per_s": round(speed)})
    )


if __name__ == "__main__":
    main()
