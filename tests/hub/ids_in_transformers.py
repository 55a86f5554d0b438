"""Answers as `in_transformers.py` does, about tokenizers and configs. It needs no PyTorch, so it starts sooner."""

import json
import pickle
import sys
from pathlib import Path

sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]

import transformers as hf  # noqa: E402


def answer(name=None, texts=(), model_type=None, **settings):
    if model_type:
        config = hf.AutoConfig.for_model(model_type, **settings)
        return [json.loads(config.to_json_string(use_diff=short)) for short in (True, False)]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return {
        "plain": [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts],
        "dressed": tokenizer(texts[0])["input_ids"],
        "size": max(tokenizer.get_vocab().values()) + 1,
        "end": tokenizer.eos_token_id,
        "templates": tokenizer.chat_template,
    }


questions = pickle.loads(Path(sys.argv[1]).read_bytes())
Path(sys.argv[1]).write_bytes(pickle.dumps({key: answer(**each) for key, each in questions.items()}))
