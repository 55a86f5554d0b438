"""Has PEFT write and run adapters. It answers each line of JSON, so one process serves a whole test file."""

import json
import sys
import warnings

import peft
import torch
import transformers as hf

INPUTS = torch.arange(24).reshape(2, 12) * 7 % 31 + 1


def base_model(name, kind=None):
    kind = getattr(hf, kind or hf.AutoConfig.from_pretrained(name).architectures[0])
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def logits(model):
    size = getattr(model.config, "image_size", None)
    shape = (2, model.config.num_channels, size, size) if size else ()
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0)) if size else INPUTS
    return {"inputs": inputs.tolist(), "logits": model.eval()(inputs).logits.tolist()}


def write_model(folder, model_type, settings):
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(model_type, **settings))
    for weight in model.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return {}


def write_adapter(folder, base, settings):
    model = peft.get_peft_model(base_model(base), peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return logits(model)


def run_adapter(folder, kind=None):
    base = base_model(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path, kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return logits(peft.PeftModel.from_pretrained(base, folder))


hf.logging.disable_progress_bar()
answers, sys.stdout = sys.stdout, sys.stderr
with torch.no_grad():
    for line in sys.stdin:
        action, arguments = json.loads(line)
        torch.manual_seed(0)
        try:
            answer = globals()[action](**arguments)
        except Exception as error:  # One model's failure should not hide the others' results.
            answer = {"error": repr(error)}
        print(json.dumps(answer), file=answers, flush=True)
