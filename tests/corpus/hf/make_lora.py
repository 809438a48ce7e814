"""Makes `lora-merge`: a base, its LoRA adapter, and a training save of both. Needs torch, transformers and peft."""

import sys
from pathlib import Path

import peft
import torch
import torch.distributed.checkpoint as dcp

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from make_case import OUT, Case, tiny

ABOUT = "A bf16 Llama with a LoRA and a trained head. The values are sixteenths, so every sum is exact in fp32."
ORIGIN = f"peft {peft.__version__} on torch {torch.__version__}. Expected: peft's own merge."


def sixteenths(weights):
    for weight in weights:
        weight.data.copy_(torch.randint(-16, 17, weight.shape) / 16)


with Case("lora-merge", ABOUT, ORIGIN) as case:
    base = tiny("llama", num_hidden_layers=1, vocab_size=13, hidden_size=8, intermediate_size=6).bfloat16()
    sixteenths(base.parameters())
    base.save_pretrained("input/base")
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(base, config)
    sixteenths(weight for weight in model.parameters() if weight.requires_grad)
    config.base_model_name_or_path = "example/base"
    model.save_pretrained("input/adapter", save_embedding_layers=False)
    Path("input/adapter/README.md").unlink()

    save = "input/run/checkpoint-20"
    dcp.save(model.state_dict(), checkpoint_id=save, no_dist=True)
    base.config.save_pretrained(save)
    config.save_pretrained(save)

    case.expect(model.merge_and_unload().state_dict())
    case.converts("input/adapter", "--merge-lora", "--base", "input/base")
    case.converts("input/run", "--merge-lora")
    case.check("convert", "input/adapter", OUT, "--merge-lora", fails_naming=["example/base", "--base"])
