"""One rank of a CPU training job that saves DeepSpeed checkpoints. make.py launches it.

Needs torch and deepspeed; some cases also need lightning, or transformers and accelerate.
Expected values are read from the live engine, never from the saved files.
"""

import argparse
import contextlib
import hashlib
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")
DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64", torch.bool: "BOOL"}
VERSION = tuple(int(part) for part in deepspeed.__version__.split(".")[:2])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def digest(tensor):
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    shape = ",".join(map(str, tensor.shape))
    return f"{DTYPES[tensor.dtype]} [{shape}] {hashlib.sha256(data).hexdigest()[:16]}"


def digests(tensors, dtype=None):
    return {n: digest(t.to(dtype) if dtype and t.is_floating_point() else t) for n, t in sorted(tensors.items())}


def use_cpu_before_0_14():
    """These releases have no plain-CPU accelerator, so register one through set_accelerator."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    class Idle:
        """A stream or event with nothing to wait for."""

        def __init__(self, *args, **kwargs):
            pass

        def __getattr__(self, name):
            return lambda *args, **kwargs: True

    class Flatten:
        def load(self, *args, **kwargs):
            return argparse.Namespace(
                flatten=torch._utils._flatten_dense_tensors, unflatten=torch._utils._unflatten_dense_tensors
            )

    class Cpu(CUDA_Accelerator):
        Stream = Event = Idle
        FloatTensor, ByteTensor, LongTensor = torch.FloatTensor, torch.ByteTensor, torch.LongTensor

    answers = dict(
        device_name="cpu",
        current_device="cpu",
        current_device_name="cpu",
        communication_backend_name="gloo",
        set_device=None,
        synchronize=None,
        empty_cache=None,
        range_push=None,
        range_pop=None,
        device_count=1,
        is_available=True,
        is_synchronized_device=True,
        on_accelerator=True,
        is_bf16_supported=True,
        is_fp16_supported=True,
        memory_allocated=0,
        max_memory_allocated=0,
        memory_cached=0,
        max_memory_cached=0,
        memory_stats=None,
        reset_peak_memory_stats=None,
        total_memory=1 << 32,
        current_stream=Idle(),
        default_stream=Idle(),
        stream=contextlib.nullcontext(),
    )
    for name, answer in answers.items():
        setattr(Cpu, name, lambda *args, _answer=answer, **kwargs: _answer)
    set_accelerator(Cpu())
    torch.Tensor.record_stream = lambda *args: None
    for name, module in list(sys.modules.items()):
        if name.startswith("deepspeed.") and "UtilsBuilder" in vars(module):
            module.UtilsBuilder = Flatten


def add_flat_collectives():
    """Gloo in torch 2.1 lacks these two."""

    def all_gather(output_tensor, input_tensor, group=None, async_op=False):
        pieces = list(output_tensor.detach().view(-1).chunk(dist.get_world_size(group)))
        return dist.all_gather(pieces, input_tensor.detach().reshape(-1).clone(), group, async_op)

    def reduce_scatter(output_tensor, input_tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        dist.all_reduce(total := input_tensor.clone(), op, group)
        output_tensor.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)])

    dist.all_gather_into_tensor, dist.reduce_scatter_tensor = all_gather, reduce_scatter


# ---------------------------------------------------------------- models


class Linear(nn.Linear):
    """Older torch has no fp16 matrix product on CPU."""

    def forward(self, x):
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(x.float(), self.weight.float(), bias).to(x.dtype)


class Lora(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base_layer = Linear(inputs, outputs).requires_grad_(False)
        self.lora_A, self.lora_B = Linear(inputs, 3, bias=False), Linear(3, outputs, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


class Block(nn.Module):
    def __init__(self, width, hidden, features):
        super().__init__()
        self.up = (Lora if "lora" in features else Linear)(width, hidden)
        self.down = Linear(hidden, width)
        self.gain = nn.Parameter(torch.empty(width))

    def forward(self, x):
        return x + self.down(self.up(x * self.gain).abs())


class Net(nn.Module):
    """Features: tied, lora, scalar, empty, ints, floats, moe, reused."""

    def __init__(self, case):
        super().__init__()
        (vocab, width, hidden), self.features = case["dims"], case["features"].split()
        self.embed = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, hidden, self.features) for _ in range(2))
        if "reused" in self.features:
            self.blocks.append(self.blocks[0])
        if "moe" in self.features:
            from deepspeed.moe.layer import MoE

            self.moe = MoE(
                width,
                Linear(width, width),
                num_experts=case["experts"],
                ep_size=case["ep"],
                min_capacity=0,
                drop_tokens=False,
                use_rts=False,
            )
        self.head = Linear(width, vocab, bias=False)
        if "tied" in self.features:
            self.head.weight = self.embed.weight
        if "lora" in self.features:
            self.embed.requires_grad_(False)
        if "scalar" in self.features:
            self.temperature = nn.Parameter(torch.tensor(0.0))
        if "empty" in self.features:
            self.blocks[0].unused = nn.ParameterDict({"weight": nn.Parameter(torch.empty(0, width))})
        if "ints" in self.features:
            self.register_buffer("seen", torch.tensor(2**40 + 1))
            self.register_buffer("ids", torch.randint(2**25, 2**50, (1, 5)))
            self.register_buffer("mask", torch.rand(3, 3) > 0.5)
        if "floats" in self.features:
            self.blocks[1].register_buffer("mean", torch.randn(width))
        self.register_buffer("cache", torch.randn(3), persistent=False)
        for name, param in self.named_parameters():
            if ".deepspeed_experts." in name:
                torch.manual_seed(torch.initial_seed() + 1 + RANK % case["ep"])
            nn.init.normal_(param, std=0.4)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        if "moe" in self.features:
            x = x + self.moe(x)[0]
        x = self.head(x)
        if "scalar" in self.features:
            x = x * self.temperature
        return nn.functional.cross_entropy(x.float(), tokens.roll(1))


def llama(case):
    from transformers import LlamaConfig, LlamaForCausalLM

    vocab, width, hidden = case["dims"]
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=vocab,
            hidden_size=width,
            intermediate_size=hidden,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=64,
            tie_word_embeddings="tied" in case["features"],
            use_cache=False,
        )
    )


def config_of(case):
    zero = {"stage": case["stage"], "reduce_bucket_size": 4096, "allgather_bucket_size": 4096, **case["zero"]}
    if case["stage"] == 3:
        zero = {"stage3_param_persistence_threshold": 8, "overlap_comm": False, **zero}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    if case["dtype"] != "fp32":
        config[case["dtype"]] = {"enabled": True, **({"initial_scale_power": 4} if case["dtype"] == "fp16" else {})}
    return {**config, **case["config"]}


def optimizer_of(model, case):
    params = [p for p in model.parameters() if p.requires_grad]
    kinds = {1: lambda p: 0, 2: lambda p: int(p.dim() < 2), 3: lambda p: 2 - min(p.dim(), 2)}[case["groups"]]
    groups = [
        {"params": [p for p in params if kinds(p) == k], "lr": 0.01 * (k + 1), "weight_decay": 0.1 / (k + 1)}
        for k in range(case["groups"])
    ]
    if "moe" in case["features"]:
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_experts

        groups = split_experts([{**group, "name": f"group{k}"} for k, group in enumerate(groups)])
    return torch.optim.AdamW(groups)


def engine_of(case, model=None, **kwargs):
    model = model or Net(case)
    return deepspeed.initialize(model=model, optimizer=optimizer_of(model, case), config=config_of(case), **kwargs)[0]


def train_step(engine, case):
    order = torch.Generator().manual_seed(engine.global_steps)
    engine.backward(engine(torch.randperm(case["dims"][0], generator=order)))
    engine.step()


# ---------------------------------------------------------------- ground truth


def whole(param):
    if getattr(param, "ds_numel", None) == 0:
        return torch.empty(param.ds_shape, dtype=param.dtype)
    with deepspeed.zero.GatheredParameters([param]) if hasattr(param, "ds_id") else contextlib.nullcontext():
        return param.detach().clone()


def live_state(engine, case):
    """Return (state dict with fp32 masters, Adam moments) of the running engine. Collective."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if case["stage"] in (1, 2) and hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        # DeepSpeed links the moments when only the first group has stepped; have it link all groups.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    values, moments = {}, {}
    for name, param in engine.module.named_parameters():
        values[param] = working = whole(param)
        partitioned = hasattr(param, "_hp_mapping") or hasattr(param, "ds_id")
        if not (partitioned and param.requires_grad and working.numel()):
            continue
        if working.dtype != torch.float32:
            values[param] = safe_get_full_fp32_param(param).clone()
            assert torch.equal(values[param].to(working.dtype), working), f"{name}: master is not the live weight"
        if case["moments"]:
            for key in MOMENTS:
                moments[f"optimizer.{name}.{key}"] = safe_get_full_optimizer_state(param, key).clone()
    state = {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, nn.Parameter):
            state[name] = tensor.clone()
        elif tensor.requires_grad or not case["exclude_frozen"]:
            state[name] = values[tensor]
    return state, moments


def from_all_ranks(value):
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    return values


def peer_verdict(root, tag, state):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    try:
        theirs = digests(get_fp32_state_dict_from_zero_checkpoint(root, tag), torch.float32)
    except Exception as error:
        return f"raises {type(error).__name__}"
    ours = digests(state, torch.float32)
    wrong = [name for name in sorted(ours.keys() | theirs.keys()) if ours.get(name) != theirs.get(name)]
    return f"drops or differs on {len(wrong)} of {len(ours)} tensors (first: {wrong[0]})" if wrong else "agrees"


def record(case, state, moments, root="input", tag=None, suffix=""):
    """Rank 0 writes the expected files, and the facts that make.py puts in case.json."""
    dist.barrier()
    if RANK == 0:
        files = {
            "model": digests(state),
            "fp32": digests(state, torch.float32),
            "bf16": digests(state, torch.bfloat16),
            "fp16": digests(state, torch.float16),
            "optimizer": digests(moments),
        }
        for name, content in files.items():
            Path(f"{name}{suffix}.json").write_text(json.dumps(content, indent=1) + "\n")
        Path("facts.json").write_text(
            json.dumps(
                {
                    "deepspeed": deepspeed.__version__,
                    "torch": torch.__version__.split(".post")[0],
                    "peer": peer_verdict(root, tag, state),
                }
            )
        )
    dist.barrier()


# ---------------------------------------------------------------- kinds of job


def plain(case):
    engine = engine_of(case)
    for step, tag in case["saves"]:
        while engine.global_steps < step:
            train_step(engine, case)
        extra = {"exclude_frozen_parameters": True} if case["exclude_frozen"] else {}
        engine.save_checkpoint("input", tag=tag, client_state={"epoch": 1}, **extra)
        state, moments = live_state(engine, case)
        if "moe" in case["features"]:
            state, moments = (number_experts_globally(tensors, case) for tensors in (state, moments))
        record(case, state, moments, suffix="" if step == case["saves"][-1][0] else f"-step{step}")


def universal(case):
    engine = engine_of(case)
    train_step(engine, case)
    engine.save_checkpoint("input")
    # The working weights, since the engine's own look-up of masters has the converter's fault too.
    record(case, engine.module.state_dict(), {})
    if RANK != 0:
        return
    tag = "global_step1"
    os.rename("input", "source")
    arguments = argparse.Namespace(
        input_folder=f"source/{tag}",
        output_folder=f"input/{tag}_universal",
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    importlib.import_module("deepspeed.checkpoint.ds_to_universal").main(arguments)
    shutil.rmtree("source")


def number_experts_globally(tensors, case):
    merged, marker = {}, ".deepspeed_experts."
    for ep_rank, part in enumerate(from_all_ranks(tensors)[: case["ep"]]):
        for name, tensor in part.items():
            if marker in name:
                head, tail = name.split(marker)
                local, rest = tail.split(".", 1)
                name = f"{head}{marker}{ep_rank * case['experts'] // case['ep'] + int(local)}.{rest}"
            merged[name] = tensor
    return merged


def pipeline(case):
    from deepspeed.pipe import LayerSpec, PipelineModule

    _, width, hidden = case["dims"]
    layers = [
        LayerSpec(nn.Linear, width, hidden),
        torch.tanh,
        LayerSpec(nn.Linear, hidden, hidden),
        LayerSpec(nn.LayerNorm, hidden),
        LayerSpec(nn.Linear, hidden, width),
    ]
    model = PipelineModule(
        layers,
        num_stages=2,
        loss_fn=lambda y, t: (y - t).float().square().mean(),
        partition_method="uniform",
        seed_layers=True,
        base_seed=case["seed"],
    )
    engine = engine_of(case, model)
    dtype = next(model.parameters()).dtype
    for _ in range(2):
        engine.train_batch(iter([(torch.randn(4, width).to(dtype), torch.randn(4, width).to(dtype))]))
    engine.save_checkpoint("input")
    parts = from_all_ranks(live_state(engine, case))
    record(case, *({name: t for part in parts for name, t in part[k].items()} for k in (0, 1)))


def autotp(case):
    model = llama(case)
    shapes = {name: param.shape for name, param in model.named_parameters()}
    engine = deepspeed.initialize(
        model=model,
        config={**config_of(case), "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}},
    )[0]
    for step in range(2):
        tokens = torch.randperm(case["dims"][0], generator=torch.Generator().manual_seed(step))[None]
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint("input")
    parts = from_all_ranks(live_state(engine, case))[: case["config"]["tensor_parallel"]["autotp_size"]]

    def join(name, pieces):
        shape = shapes[name.removeprefix("optimizer.").rsplit(".exp_avg", 1)[0]]
        cut = [dim for dim in range(len(shape)) if pieces[0].shape[dim] != shape[dim]]
        assert cut or all(torch.equal(pieces[0], piece) for piece in pieces), name
        return torch.cat(pieces, cut[0]) if cut else pieces[0]

    record(case, *({name: join(name, [part[k][name] for part in parts]) for name in parts[0][k]} for k in (0, 1)))


def lightning(case):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DeepSpeedStrategy
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    class OnCpu(DeepSpeedStrategy):
        """The stock strategy insists on CUDA. Only device and process setup differ here."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()

    class Task(pl.LightningModule):
        def __init__(self, width, note):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net(case)

        def training_step(self, batch, index):
            loss = self.net(batch[0])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = optimizer_of(self, case)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=WORLD,
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        precision={"bf16": "bf16-true", "fp32": "32-true"}[case["dtype"]],
        use_distributed_sampler=False,
        strategy=OnCpu(
            config=config_of(case), cluster_environment=LightningEnvironment(), process_group_backend="gloo"
        ),
        callbacks=[saver := pl.callbacks.ModelCheckpoint(monitor="loss", save_top_k=-1, every_n_epochs=2)],
    )
    saver.dirpath = "input"  # The constructor would make it absolute, and it is saved in the checkpoint.
    rows = [torch.randperm(case["dims"][0]) for _ in range(2)]
    trainer.fit(Task(case["dims"][1], "tiny"), torch.utils.data.DataLoader(rows))
    state, moments = live_state(trainer.strategy.deepspeed_engine, case)
    record(case, state, moments, root=saver.best_model_path)
    if RANK == 0:
        theirs = convert_zero_checkpoint_to_fp32_state_dict(saver.best_model_path, "converted.ckpt")
        os.remove("converted.ckpt")
        assert digests(theirs["state_dict"], torch.float32) == digests(state, torch.float32)
        print("keys of Lightning's converted file:", list(theirs))


def trainer(case):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "input",
        deepspeed=config_of(case),
        max_steps=2,
        save_steps=2,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        optim="adamw_torch",
        weight_decay=0.1,
        bf16=case["dtype"] == "bf16",
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
        seed=case["seed"],
    )
    # Without a GPU, accelerate takes a DeepSpeed job for a single process.
    vars(arguments.distributed_state).update(num_processes=WORLD, process_index=RANK, local_process_index=RANK)
    rows = [{"input_ids": (row := torch.randperm(case["dims"][0])), "labels": row} for _ in range(2 * WORLD)]
    job = Trainer(llama(case), arguments, train_dataset=rows)
    job.train()
    record(case, *live_state(job.model_wrapped, case), root="input/checkpoint-2")


def main():
    if VERSION < (0, 14):
        use_cpu_before_0_14()
    if torch.__version__ < "2.2":
        add_flat_collectives()
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Gloo alone; compiles nothing.
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=RANK, world_size=WORLD)
    deepspeed.init_distributed("gloo")
    for case in json.loads(sys.argv[2]):
        os.chdir(case["folder"])
        torch.manual_seed(case["seed"])
        globals()[case["kind"]](case)
        dist.barrier()


if __name__ == "__main__":
    main()
