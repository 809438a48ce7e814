"""Makes the `hf` cases about which of a save's tensors are the model: averages, adapters and diffusers' folders.

Needs torch 2.13, transformers, peft, diffusers and deepspeed; CPU, one process: `python make_tensors.py`.
"""

import copy
import os
import shutil
import sys
import tempfile
from pathlib import Path

import diffusers
import diffusers.training_utils
import peft
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from make_case import Case, randomized, tiny

ADAPTER = "out/a/adapter_model.safetensors"
SMALL = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1}


def network() -> nn.Module:
    return randomized(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 4)))


def prefixed(prefix: str, tensors: dict) -> dict:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def stepped(model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    sum(parameter.sum() for parameter in trained).backward()
    optimizer.step()
    return optimizer


def averages() -> None:
    about = "A moving average beside the model or alone, and Composer's nesting."
    origin = "torch.save and DCP of torch 2.13.0, with keys arranged as each trainer does. Expected: the live tensors."
    with Case("averages", about, origin) as case:
        model = network()
        optimizer = stepped(model).state_dict()
        live = model.state_dict()
        module = network()
        mean = module.state_dict()
        case.expect(live)
        case.expect(mean, "ema.json")
        swa = torch.optim.swa_utils.AveragedModel(module).state_dict()
        listed = diffusers.training_utils.EMAModel(module.parameters()).state_dict()
        beside = {
            "dit": ("ema", {"model": live, "ema": mean, "opt": optimizer}),
            "timm": ("state_dict_ema", {"state_dict": live, "state_dict_ema": mean}),
            "torchvision": ("model_ema", {"model": live, "model_ema": swa}),
            "list": ("ema_state_dict", {"model_state": live, "ema_state_dict": listed}),
        }
        for name, (key, state) in beside.items():
            torch.save(state, f"input/{name}.pt")
            case.converts(f"input/{name}.pt")
            case.converts(f"input/{name}.pt", "--ema", to="ema.json")
            case.check("inspect", f"input/{name}.pt", stdout_has=[f"average     {key} "])
        case.refuses("input/dit.pt", "--ema", "--state", "all", naming=["--state model"])

        dcp.save({"app": {"model": live, "ema": mean}}, checkpoint_id="input/dcp")
        case.converts("input/dcp")
        case.converts("input/dcp", "--ema", to="ema.json")
        case.check("inspect", "input/dcp", stdout_has=["average     app.ema "])

        frozen = {"first_stage_model.weight": torch.rand(2)}
        dotless = {"model_ema." + name.replace(".", ""): tensor for name, tensor in mean.items()}
        state = prefixed("model.", live) | frozen | dotless | {"model_ema.decay": torch.tensor(0.9)}
        torch.save({"state_dict": state}, "input/ldm.ckpt")
        case.converts("input/ldm.ckpt", "--ema", to=case.expect(prefixed("model.", mean) | frozen, "ldm.json"))

        swapped = {"state_dict": mean, "ema_state_dict": prefixed("module.", live), "message_hub": {}}
        alone = {
            "mmengine": swapped,
            "ultralytics": {"epoch": 1, "model": None, "ema": module, "optimizer": optimizer},
            "alone": {"ema": mean, "opt": optimizer},
        }
        for name, state in alone.items():
            torch.save(state, f"input/{name}.pt")
            case.converts(f"input/{name}.pt", to="ema.json")
            case.converts(f"input/{name}.pt", "--ema", to="ema.json")

        torch.save({"model": live, "ema_0": mean, "ema_1": mean}, "input/two.pt")
        case.refuses("input/two.pt", "--ema", naming=["ema_0", "ema_1"])
        state = {"model": live, "optimizers": {"AdamW": optimizer}}
        torch.save({"state": state, "rng": [{"torch": torch.zeros(4, dtype=torch.uint8)}]}, "input/composer.pt")
        case.converts("input/composer.pt")
        case.refuses("input/composer.pt", "--ema", naming=["no moving average"])


def diffusers_run() -> None:
    about = "A diffusers run with a sharded unet/ and a unet_ema/, and a model that has only a variant."
    with Case("diffusers", about, "save_pretrained of diffusers 0.43.0. Expected: the live tensors.") as case:
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (2,)}
        model = diffusers.UNet2DModel(layers_per_block=1, norm_num_groups=1, mid_block_type=None, **blocks)
        mean = randomized(copy.deepcopy(model))
        model.save_pretrained("input/checkpoint-10/unet", max_shard_size=2000)
        mean.save_pretrained("input/checkpoint-10/unet_ema")
        model.save_pretrained("variant", variant="fp16", max_shard_size=2000)
        case.expect(model.state_dict())
        case.expect(mean.state_dict(), "ema.json")
        for source in ["input", "input/checkpoint-10", "input/checkpoint-10/unet"]:
            case.converts(source)
            case.converts(source, "--ema", to="ema.json")
        case.converts("input/checkpoint-10/unet_ema", "--ema", to="ema.json")
        case.converts("variant")
        case.check("latest", "input", stdout_has=["checkpoint-10"])
        case.check("convert", "input", "out/u", tensors={"out/u/diffusion_pytorch_model.safetensors": "model.json"})
        shards = {"out/u/diffusion_pytorch_model-*.safetensors": "model.json"}
        case.check("convert", "variant", "out/u", "--max-shard-size", "2000", tensors=shards)
        pipeline = {"write": {"input/checkpoint-10/model_index.json": "{}"}}
        case.refuses("input/checkpoint-10", naming=["pipeline", "unet"], prepare=pipeline)
        average = "input/checkpoint-10/unet_ema/diffusion_pytorch_model.safetensors"
        other = {"variant/diffusion_pytorch_model.ema.safetensors": average}
        case.refuses("variant", naming=["several variants"], prepare={"copy": other})


def save_with_zero(model: nn.Module, folder: str) -> None:
    """As Trainer saves a PeftModel: without the frozen weights, and with the adapter beside them."""
    import deepspeed

    config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(trained), config=config)
    engine.backward(sum(parameter.sum() for parameter in trained))
    engine.step()
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    for script in ("zero_to_fp32.py", "zero_to_torch.py"):
        os.remove(f"{folder}/{script}")
    model.save_pretrained(folder)
    os.remove(f"{folder}/README.md")


def adapted(base: nn.Module) -> nn.Module:
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def adapters() -> None:
    about = "LoRA jobs that also trained a projector, or resized the vocabulary."
    origin = "peft 0.22.0, with torch.save, DCP and ZeRO-2 of deepspeed 0.20.4. Expected: what peft saved."
    with Case("lora-and-more", about, origin) as case:
        base = tiny("llama", **SMALL)
        base.model.projector = nn.Linear(3, 8)
        model = adapted(base)
        base.model.projector.requires_grad_(True)
        optimizer = stepped(model)
        model.peft_config["default"].save_pretrained("input")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "input/projector.pt")
        save_with_zero(model, "input/projector/checkpoint-1")
        case.expect(load_file("input/projector/checkpoint-1/adapter_model.safetensors"), "adapter.json")
        for source in ["input/projector", "input/projector.pt"]:
            case.check("convert", source, "out/a", fails_naming=["projector.weight", "--allow missing"])
        for flags in [["--allow", "missing"], ["--exclude", "*.projector.*"]]:
            case.check("convert", "input/projector", "out/a", *flags, tensors={ADAPTER: "adapter.json"})

        base = tiny("llama", **SMALL)
        base.config.save_pretrained("base")
        base.name_or_path = "base"
        base.resize_token_embeddings(15, mean_resizing=False)
        model = adapted(base)
        save_with_zero(model, "input/resized/checkpoint-1")
        saved = load_file("input/resized/checkpoint-1/adapter_model.safetensors")
        case.expect(saved, "resized.json")
        case.expect({name: tensor for name, tensor in saved.items() if ".lora_" in name}, "lora.json")
        model.peft_config["default"].save_pretrained("input/whole/lora_adapter")
        dcp.save({"model": model.state_dict()}, checkpoint_id="input/whole")
        for source in ["input/resized", "input/whole"]:
            case.check("convert", source, "out/a", tensors={ADAPTER: "resized.json"})
        moved = {"copy": {"elsewhere/config.json": "base/config.json"}, "remove": ["base"]}
        given = ["convert", "input/whole", "out/a", "--assets", "elsewhere"]
        case.check(*given, prepare=moved, tensors={ADAPTER: "resized.json"})
        unknown = {"prepare": {"remove": ["base"]}, "warns_naming": ["embed", "resized"]}
        case.check("convert", "input/whole", "out/a", **unknown, tensors={ADAPTER: "lora.json"})
        case.check("convert", "input/resized", fails_naming=["say where"])
        case.check("convert", "input/resized", "out/a", "--stage", "2", fails_naming=["--zero-stage 2"])


if __name__ == "__main__":
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
    averages()
    diffusers_run()
    rendezvous = tempfile.mkdtemp()
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}/file", rank=0, world_size=1)
    adapters()
    torch.distributed.destroy_process_group()
    shutil.rmtree(rendezvous)
