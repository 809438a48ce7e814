"""Tiny DeepSpeed jobs on CPU ranks, which train, save and resume. test_zero.py starts them.

A job writes what its live engine holds to `report`, so no expected value comes from a checkpoint's files.
"""

import argparse
import gc
import importlib
import os
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups, safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")
SAVE_STEP = 2


def main(rank, job, store, report):
    gc.freeze()  # DeepSpeed collects often, and each pass would copy the forked heap.
    world = job["world"]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(world)))
    sys.path.insert(0, str(Path(__file__).parents[1] / "corpus/zero"))
    sys.dont_write_bytecode = True
    models = importlib.import_module("make_worker")  # It reads the rank when it is imported.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Gloo alone; compiles nothing.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # The models multiply in fp32.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    deepspeed.init_distributed("gloo")
    # A resumed job starts from other weights, so whatever it fails to load shows.
    torch.manual_seed(job["seed"])
    torch.save(globals()[job["kind"]](job, models), f"{report}.{rank}")
    dist.barrier()


def snapshot(engine, models):
    """This rank's working weights, buffers, masters, moments, steps and learning rates. Collective."""
    live = engine.module.state_dict(keep_vars=True)
    tensors = {f"working.{name}": models.whole(tensor) for name, tensor in live.items()}
    names = {param: name for name, param in engine.module.named_parameters()}
    optimizer = engine.optimizer
    for param, key, tensor in (stage3_state if engine.zero_optimization_stage() == 3 else flat_state)(optimizer):
        tensors[f"{key}.{names[param]}"] = tensor.clone()
    experts = groups._get_expert_parallel_rank(groups._get_max_expert_size_name()) if engine.has_moe_layers else 0
    return {
        "shard": (engine.checkpoint_mp_rank, experts),
        "tensors": tensors,
        "steps": (engine.global_steps, {int(state["step"]) for state in optimizer.optimizer.state.values()}),
        "settings": [(group["lr"], group["weight_decay"]) for group in optimizer.optimizer.param_groups],
        "loss_scale": getattr(getattr(optimizer, "loss_scaler", None), "cur_scale", 1.0),
    }


def stage3_state(optimizer):
    for param in (param for group in optimizer.fp16_groups for param in group):
        yield param, "master", safe_get_full_fp32_param(param)
        for key in MOMENTS:
            yield param, key, safe_get_full_optimizer_state(param, key)


def flat_state(optimizer):
    """DeepSpeed's own accessors ignore round robin, so find each weight by its address in the live flat buffer."""
    is_bf16_optimizer = hasattr(optimizer, "bf16_groups")
    members = optimizer.bf16_groups if is_bf16_optimizer else optimizer.bit16_groups
    buffers = optimizer.bf16_groups_flat if is_bf16_optimizer else optimizer.bit16_groups_flat
    for index, group in enumerate(optimizer.optimizer.param_groups):
        master, ranks = group["params"][0], optimizer.real_dp_process_group[index]
        for key, own in {"master": master, **{key: optimizer.optimizer.state[master][key] for key in MOMENTS}}.items():
            pieces = [torch.empty_like(own) for _ in range(dist.get_world_size(ranks))]
            dist.all_gather(pieces, own.detach(), ranks)
            for param in members[index]:
                start = (param.data_ptr() - buffers[index].data_ptr()) // param.element_size()
                yield param, key, torch.cat(pieces)[start : start + param.numel()].view(param.shape)


def save_or_resume(job, models, engine, step):
    """Reach the save, by training or by loading it, and go one step further."""
    if "load" in job:
        path, client_state = engine.load_checkpoint(job["load"], load_module_strict=not job["exclude_frozen"])
        assert path, "DeepSpeed found no checkpoint"
        assert client_state["progress"] == argparse.Namespace(epoch=1)
    else:
        for _ in range(SAVE_STEP):
            step()
        client_state = {"progress": argparse.Namespace(epoch=1)}
        engine.save_checkpoint(job["save"], client_state=client_state, exclude_frozen_parameters=job["exclude_frozen"])
    at_save = snapshot(engine, models)
    step()
    return {"at_save": at_save, "next": snapshot(engine, models)}


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def plain(job, models):
    engine = models.engine_of(job, lr_scheduler=decay)
    return save_or_resume(job, models, engine, lambda: models.train_step(engine, job))


def from_dcp(job, models):
    """Take over the run of the DCP corpus's model."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "corpus/dcp"))
    model = importlib.import_module("make_common").Tiny(job["seed"], depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=models.config_of(job))[0]
    path, _ = engine.load_checkpoint(job["load"])
    assert path, "DeepSpeed found no checkpoint"
    at_save = snapshot(engine, models)
    engine.backward(engine(torch.arange(13)))
    engine.step()
    return {"at_save": at_save, "next": snapshot(engine, models)}


def own_mpu(job, models):
    """Two tensor-parallel ranks, each with weights of its own."""
    rank, world = dist.get_rank(), dist.get_world_size()
    across = [dist.new_group([first, first + 1]) for first in range(0, world, 2)][rank // 2]
    along = [dist.new_group(range(first, world, 2)) for first in range(2)][rank % 2]
    mpu = argparse.Namespace(
        get_model_parallel_rank=lambda: rank % 2,
        get_model_parallel_world_size=lambda: 2,
        get_model_parallel_group=lambda: across,
        get_data_parallel_rank=lambda: rank // 2,
        get_data_parallel_world_size=lambda: world // 2,
        get_data_parallel_group=lambda: along,
    )
    torch.manual_seed(job["seed"] + 100 * (rank % 2))
    engine = models.engine_of(job, mpu=mpu)
    return save_or_resume(job, models, engine, lambda: models.train_step(engine, job))


def pipeline(job, models):
    """The first and the last layer are tied. Layer 1 has the same shapes, but is frozen."""
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    width = job["dims"][1]
    torch.manual_seed(job["seed"] + 100 * (dist.get_rank() % job.get("tp", 1)))
    tied = TiedLayerSpec("ends", nn.Linear, width, width, bias=False)
    second = nn.Linear(width, width, bias=False).requires_grad_("lora" not in job["features"])
    layers = [tied, second, nn.Linear(width, width), torch.tanh, LayerSpec(nn.LayerNorm, width), tied]
    tp = job.get("tp", 1)
    sliced = {"topology": PipeModelDataParallelTopology(2, tp, job["world"] // (2 * tp))}
    model = PipelineModule(
        layers,
        **(sliced if tp > 1 else {"num_stages": 2}),
        loss_fn=lambda y, t: (y - t).float().square().mean(),
        partition_method="uniform",
    )
    engine = models.engine_of(job, model)

    def step():
        order = torch.Generator().manual_seed(engine.global_steps)
        engine.train_batch(iter([tuple(torch.randn(2, 4, width, generator=order).to(second.weight.dtype))]))

    return save_or_resume(job, models, engine, step)


def autotp(job, models):
    """The report also has the weights from before they were cut."""
    vocab, model = job["dims"][0], models.llama(job)
    uncut = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = {"type": "AdamW", "params": {"lr": job.get("lr", 0.01), "torch_adam": True}}
    engine = deepspeed.initialize(model=model, config={**models.config_of(job), "optimizer": optimizer})[0]

    def step():
        tokens = torch.randperm(vocab, generator=torch.Generator().manual_seed(engine.global_steps))[None]
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    return {**save_or_resume(job, models, engine, step), "uncut": uncut}


def trainer(job, models):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    rank, report = dist.get_rank(), {}

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            report.setdefault("first_step", state.global_step)
            if state.global_step == SAVE_STEP:
                report["at_save"] = snapshot(run.model_wrapped, models)
                report["random"] = torch.get_rng_state()

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == SAVE_STEP + 1:
                report["next"] = snapshot(run.model_wrapped, models)
                control.should_training_stop = True

    arguments = TrainingArguments(
        job["save"],
        deepspeed=models.config_of(job) | {"gradient_accumulation_steps": "auto"},
        max_steps=8,
        save_steps=SAVE_STEP,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=job.get("accumulation", 1),
        learning_rate=0.01,
        optim="adamw_torch",
        weight_decay=0.1,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
    )
    # Without a GPU, accelerate takes a DeepSpeed job for a single process.
    vars(arguments.distributed_state).update(num_processes=job["world"], process_index=rank, local_process_index=rank)
    row = torch.arange(job["dims"][0])
    run = Trainer(models.llama(job), arguments, train_dataset=[{"input_ids": row, "labels": row}] * 48)
    run.add_callback(Watch())
    run.train(resume_from_checkpoint=job.get("load"))
    return report


def lightning(job, models):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DeepSpeedStrategy

    report = {}

    class OnCpu(DeepSpeedStrategy):
        """The stock strategy insists on CUDA."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = models.Net(job)

        def training_step(self, batch, index):
            return self.net(batch[0])

        def on_train_batch_start(self, batch, index):
            report.setdefault("first_step", self.global_step)
            if self.global_step == SAVE_STEP:
                report["at_save"] = snapshot(self.trainer.strategy.deepspeed_engine, models)

        def on_train_batch_end(self, outputs, batch, index):
            if self.global_step == SAVE_STEP + 1:
                report["next"] = snapshot(self.trainer.strategy.deepspeed_engine, models)

        def configure_optimizers(self):
            optimizer = models.optimizer_of(self, job)
            return [optimizer], [{"scheduler": decay(optimizer), "interval": "step"}]

    pl.Trainer(
        accelerator="cpu",
        devices=job["world"],
        max_steps=SAVE_STEP + 2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        precision="bf16-true",
        use_distributed_sampler=False,
        strategy=OnCpu(
            config=models.config_of(job), cluster_environment=LightningEnvironment(), process_group_backend="gloo"
        ),
        callbacks=[pl.callbacks.ModelCheckpoint(job["save"], save_top_k=-1)],
    ).fit(Task(), torch.utils.data.DataLoader([torch.arange(job["dims"][0])] * SAVE_STEP), ckpt_path=job.get("load"))
    return report
