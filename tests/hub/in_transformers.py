"""Runs models in Transformers, under the interpreter that has PyTorch. It reads and answers with pickles."""

import pickle
import sys
from pathlib import Path

import peft
import torch
import transformers as hf


def answer(name, inputs=None, text=None, chat=None, image=None, adapter=None):
    kind = getattr(hf, hf.AutoConfig.from_pretrained(name).architectures[0])
    model, report = kind.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    found = {"odd_weights": [key for keys in report.values() for key in keys]}
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    if text or chat:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(text) if text else tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        inputs = [ids["input_ids"]]
        if model.can_generate():
            reply = model.generate(torch.tensor(inputs), do_sample=False, max_new_tokens=20)[
                0, len(inputs[0]) :
            ]
            found["greedy"] = tokenizer.decode(reply, skip_special_tokens=True)
    if image:
        inputs = hf.AutoImageProcessor.from_pretrained(name)(hf.image_utils.load_image(image))[
            "pixel_values"
        ][0][None]
    return found | {
        "inputs": torch.tensor(inputs).tolist(),
        "logits": model(torch.tensor(inputs)).logits.numpy(),
    }


with torch.no_grad():
    questions = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps({key: answer(**each) for key, each in questions.items()}))
