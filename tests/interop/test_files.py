"""torch, Lightning, transformers and peft load what reslice writes, and reslice reads what they write."""

import argparse
import json
import sys
import zipfile

import lightning
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
]
TOKENS = torch.tensor([[1, 5, 2, 7]])


def raw(tensor):
    flat = tensor.detach().reshape(-1).contiguous()
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape, raw(found[name])) == (tensor.dtype, tensor.shape, raw(tensor)), (
            name
        )


def load_strictly(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def test_torch_maps_every_dtype(cli, tmp_path):
    torch.manual_seed(0)
    state = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        state[name] = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(
            dtype
        )
    state |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "tied": state["float32"], "t": state["int16"].T}
    torch.save(state, tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", tmp_path / "out.pt")

    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert_same_bits(loaded, state)
    assert list(loaded) == list(state)
    assert loaded["tied"].data_ptr() == loaded["float32"].data_ptr()
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_protocol_and_container_is_read(cli, tmp_path, protocol, is_zip):
    block = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"c": block, "fortran": block.T, "permuted": block.transpose(1, 2, 0), "big": block.astype(">f4")}
    weight = torch.arange(12.0).reshape(3, 4)[1:, ::2]
    saved = {"model": {"w": weight, **arrays}, "args": argparse.Namespace(seen={1}, blob=b"\xff", seed=2**70)}
    torch.save(saved, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    cli("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    expected = {name: torch.tensor(array.tolist()) for name, array in arrays.items()}
    assert_same_bits(load_file(tmp_path / "out.safetensors"), expected | {"w": weight})


class Regressor(lightning.LightningModule):
    def __init__(self, width=3, options=None, scale=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(model, folder, epochs, **options):
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=epochs, logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 5)), **options)
    return trainer


def test_lightning_loads_and_resumes(cli, tmp_path):
    model = Regressor(5, argparse.Namespace(tags={"a"}, mean=np.ones(2)), torch.arange(100.0)[3:5])
    fit(model, tmp_path, 1)
    cli("convert", tmp_path / "checkpoints", tmp_path / "weights.ckpt")
    loaded = Regressor.load_from_checkpoint(tmp_path / "weights.ckpt", weights_only=False)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert (loaded.hparams.options.tags, loaded.hparams.options.mean.tolist()) == ({"a"}, [1, 1])
    assert (loaded.hparams.scale.tolist(), loaded.hparams.scale.untyped_storage().nbytes()) == ([3, 4], 8)

    cli("convert", tmp_path / "checkpoints", tmp_path / "all.ckpt", "--state", "all")
    resumed = fit(Regressor(5), tmp_path / "resumed", 2, ckpt_path=tmp_path / "all.ckpt", weights_only=False)
    assert resumed.global_step == 4
    assert [state["step"] for state in resumed.optimizers[0].state.values()] == [4, 4]

    cli("convert", tmp_path / "weights.ckpt", tmp_path / "bare.safetensors")
    cli("convert", tmp_path / "bare.safetensors", tmp_path / "bare.ckpt")
    bare = Regressor.load_from_checkpoint(tmp_path / "bare.ckpt", width=5, weights_only=True)
    assert_same_bits(bare.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_named", [False, True])
def test_lightning_takes_the_optimizer_of_a_script(cli, tmp_path, is_named):
    model = Regressor(5)
    optimizer = torch.optim.Adam(model.named_parameters() if is_named else model.parameters(), lr=0.25)

    def train_two_steps():
        for _ in range(2):
            optimizer.zero_grad()
            model.training_step(torch.ones(1, 5)).backward()
            optimizer.step()

    train_two_steps()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "script.pt")
    cli("convert", tmp_path / "script.pt", tmp_path / "all.ckpt", "--state", "all")
    resumed = Regressor(5)
    fit(resumed, tmp_path, 1, ckpt_path=tmp_path / "all.ckpt")
    train_two_steps()
    assert_same_bits(resumed.state_dict(), model.state_dict())


def test_transformers_loads_the_export_of_a_trainer_zero_run(cli, corpus, tmp_path):
    cli("convert", corpus / "zero/trainer-stage3-w2/input", tmp_path / "model")
    loaded = load_strictly(tmp_path / "model").state_dict()
    written = load_file(tmp_path / "model/model.safetensors")
    # The head is tied, and so is written once.
    assert "lm_head.weight" not in written
    written["lm_head.weight"] = written["model.embed_tokens.weight"]
    assert written.keys() == json.loads((corpus / "zero/trainer-stage3-w2/model.json").read_text()).keys()
    assert_same_bits(loaded, written)


def test_distilgpt2_in_bf16_shards_gives_the_logits_of_torchs_cast(cli, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model.config.save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in/pytorch_model.bin")
    cli("convert", tmp_path / "in", tmp_path / "out", "--dtype", "bf16", "--max-shard-size", "50MB", "--no-sync")
    (tmp_path / "in/pytorch_model.bin").unlink()

    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    loaded = load_strictly(tmp_path / "out")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("A checkpoint is", return_tensors="pt")
    assert tokens.input_ids.tolist() == [tokenizer("A checkpoint is").input_ids]
    assert loaded.dtype == torch.bfloat16
    assert torch.equal(loaded(**tokens).logits, model.to(torch.bfloat16)(**tokens).logits)


def base_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, attention_bias=True, **sizes))


def adapted_model(name="default", **options):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options)
    model = peft.get_peft_model(base_model(), config, adapter_name=name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "lora_only", "modules_to_save": ["lm_head"], "use_dora": True},
        {"bias": "all", "target_modules": ["embed_tokens", "v_proj"]},
        {"trainable_token_indices": [1, 2], "lora_bias": True},
    ],
)
def test_an_adapter_is_what_peft_would_save(cli, tmp_path, options):
    model = adapted_model("tuned", **options)
    model.peft_config["tuned"].save_pretrained(tmp_path)
    torch.save({f"module.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / "run.pt")
    cli("convert", tmp_path / "run.pt", tmp_path / "adapter", "--to", "peft")
    expected = peft.get_peft_model_state_dict(model, adapter_name="tuned")
    assert_same_bits(load_file(tmp_path / "adapter/adapter_model.safetensors"), expected)


def test_peft_loads_an_adapter_with_resized_embeddings(cli, tmp_path):
    def resized(seed):
        model = base_model()
        torch.manual_seed(seed)
        model.resize_token_embeddings(14, mean_resizing=False)
        return model

    base_model().config.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(resized(1), config)
    config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "run.pt")
    cli("convert", tmp_path / "run.pt", tmp_path / "adapter", "--assets", tmp_path / "base")
    tokens = torch.tensor([[1, 13, 12]])
    loaded = peft.PeftModel.from_pretrained(resized(2), tmp_path / "adapter")
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_peft_loads_the_adapter_of_an_fsdp_run(cli, run, tmp_path):
    run(sys.executable, __file__, tmp_path)
    assert "--to peft" in cli("convert", tmp_path / "save", tmp_path / "whole", "--to", "hf", status=2).stderr
    cli("convert", tmp_path / "save", tmp_path / "adapter", "--assets", tmp_path / "config")
    logits = peft.PeftModel.from_pretrained(base_model(), tmp_path / "adapter")(TOKENS).logits
    assert torch.equal(logits, torch.load(tmp_path / "logits.pt"))
    assert not torch.equal(logits, base_model()(TOKENS).logits)


def train_with_fsdp(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = fully_shard(adapted_model(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    dcp.save({"model": model.state_dict()}, checkpoint_id=f"{folder}/save")
    with torch.no_grad():
        logits = model(TOKENS).logits
    if rank == 0:
        model.peft_config["default"].save_pretrained(f"{folder}/config")
        torch.save(logits, f"{folder}/logits.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train_with_fsdp, (sys.argv[1],), nprocs=2, start_method="fork")
