"""Has Transformers write and run checkpoints of the kinds that are published."""

import json
import pickle
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

INPUTS = torch.arange(24).reshape(2, 12) * 7 % 41 + 1


def write(folder, model_type, settings, quantization=None):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **settings)
    model = auto(config).from_config(config)
    for weight in model.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    model.save_pretrained(folder)
    if quantization:
        tensors = load_file(file := Path(folder) / "model.safetensors")
        for name in list(tensors):
            if quantization["quant_method"] == "mxfp4" and name.endswith("_proj"):
                experts, inputs, outputs = tensors.pop(name).shape
                blocks = (experts, outputs, inputs // 32)
                tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
                tensors[f"{name}_scales"] = torch.randint(120, 126, blocks, dtype=torch.uint8)
            elif quantization["quant_method"] == "fp8" and name.endswith("_proj.weight"):
                sides = zip(tensors[name].shape, quantization["weight_block_size"], strict=True)
                tensors[f"{name}_scale_inv"] = torch.rand([n // side for n, side in sides]) / 50
                tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
        save_file(tensors, file, {"format": "pt"})
        file = file.with_name("config.json")
        quantization |= {"dequantize": True}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization}))


def auto(config):
    return hf.AutoModelForImageTextToText if hasattr(config, "text_config") else hf.AutoModelForCausalLM


def answer(folder, **made):
    if made:
        write(folder, **made)
    model, report = auto(hf.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    return {
        "odd_weights": [key for keys in report.values() for key in keys],
        "inputs": INPUTS.tolist(),
        "logits": model(input_ids=INPUTS).logits.numpy(),
    }


def answer_or_error(question):
    try:
        return answer(**question)
    except Exception as error:  # One model's failure should not hide the others' results.
        return {"odd_weights": [repr(error)]}


hf.logging.disable_progress_bar()
with torch.no_grad():
    questions = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(
        pickle.dumps({key: answer_or_error(each) for key, each in questions.items()})
    )
