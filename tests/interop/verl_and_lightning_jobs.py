"""verl and Lightning jobs that train one tiny Llama on CPU ranks, for test_verl_and_lightning.py.

    python verl_and_lightning_jobs.py JOBS

JOBS is a JSON list of the fields of `Job`; they run in turn, so that the libraries are imported once. All ranks get the
same batch, which depends on the step alone. So neither the trainer nor the number of ranks changes the run.
"""

import importlib
import json
import os
import sys
import tempfile
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

STEPS_IN_EPOCH = 3


@dataclass
class Job:
    folder: str
    """Gets the save, and `end.pt` with the state after the last step."""
    trainer: str
    """`verl`, or `lightning`."""
    strategy: str
    """For verl `fsdp2`, `fsdp1` or `fsdp1-no-mesh`. For Lightning `plain`, `model-parallel` or `deepspeed`."""
    ranks: int = 1
    fsdp_size: int = -1
    seed: int = 1
    is_tied: bool = False
    has_critic: bool = False
    save_at: int | None = None
    stop_at: int = 7
    resume: str | None = None


def make_model(seed: int, is_tied: bool) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    sizes = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2}
    # With one key head of two rows, the third rank has no part of k and v.
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=is_tied, initializer_range=0.3, use_cache=False)
    return LlamaForCausalLM(config)


def make_optimizer(parameters) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def loss_at(model: torch.nn.Module, step: int) -> torch.Tensor:
    tokens = torch.randint(19, (2, 9), generator=torch.Generator().manual_seed(step))
    return model(input_ids=tokens, labels=tokens).loss


def whole_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: it.full_tensor() if isinstance(it, DTensor) else it.clone() for name, it in model.state_dict().items()
    }


def verl_manager():
    # The manager's package imports all of verl's engines, only to name one in an annotation.
    sys.modules.setdefault("verl.workers.engine", mock.MagicMock())
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    return FSDPCheckpointManager


def verl_role(job: Job, seed: int):
    """The checkpoint manager of a model that is wrapped as verl's FSDP engine wraps it."""
    is_hybrid = 0 < job.fsdp_size < job.ranks
    shape = (job.ranks // job.fsdp_size, job.fsdp_size) if is_hybrid else (job.ranks,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=["ddp", "fsdp"][-len(shape) :])
    model = make_model(seed, job.is_tied)
    if job.strategy == "fsdp2":
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    else:
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([LlamaDecoderLayer]),
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if is_hybrid else ShardingStrategy.FULL_SHARD,
            device_id=torch.device("cpu"),
            device_mesh=mesh if job.strategy == "fsdp1" else None,
        )
    return verl_manager()(model, *make_optimizer(model.parameters()))


def run_verl(job: Job) -> dict:
    """The folders and the tracker are as `trainer/ppo/ray_trainer.py` has them."""
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

    names = ["actor", "critic"] if job.has_critic else ["actor"]
    roles = {name: verl_role(job, job.seed + 10 * number) for number, name in enumerate(names)}
    step = 0
    if job.resume:
        save = find_latest_ckpt_path(job.resume)
        step = int(save.split("global_step_")[-1])
        for name, role in roles.items():
            role.load_checkpoint(f"{save}/{name}")
    steps = []
    while step < job.stop_at:
        steps.append(step)
        for role in roles.values():
            loss_at(role.model, step).backward()
            role.optimizer.step()
            role.optimizer.zero_grad()
            role.lr_scheduler.step()
        step += 1
        if step == job.save_at:
            for name, role in roles.items():
                role.save_checkpoint(f"{job.folder}/saves/global_step_{step}/{name}", global_step=step)
            Path(job.folder, "saves/latest_checkpointed_iteration.txt").write_text(str(step))
    weights = {name: whole_weights(role.model) for name, role in roles.items()}
    return {"weights": weights, "steps": steps, "rates": set(roles["actor"].lr_scheduler.get_last_lr())}


def lightning_strategy(job: Job):
    from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

    class DeepSpeedOnCpu(DeepSpeedStrategy):
        """The stock strategy insists on CUDA."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self) -> None:
            self.set_world_ranks()

    if job.strategy == "model-parallel":
        return ModelParallelStrategy(job.ranks, 1)
    if job.strategy == "deepspeed":
        import deepspeed

        getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Gloo alone; compiles nothing.
        deepspeed.init_distributed("gloo")
        zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
        return DeepSpeedOnCpu(config=config, process_group_backend="gloo")
    return "auto"


def run_lightning(job: Job) -> dict:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    end = {"steps": [], "places": []}

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.llama = make_model(job.seed, job.is_tied)

        def configure_model(self) -> None:
            if job.strategy == "model-parallel":
                fully_shard(self.llama, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self) -> dict:
            groups = [[it for it in self.parameters() if it.ndim == ndim] for ndim in (1, 2)]
            optimizer, scheduler = make_optimizer([{"params": group} for group in groups])
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

        def training_step(self, _batch: torch.Tensor, batch_index: int) -> torch.Tensor:
            end["steps"].append(self.global_step)
            end["places"].append((self.current_epoch, batch_index))
            return loss_at(self.llama, self.global_step)

        def on_train_end(self) -> None:
            end["weights"] = {"actor": whole_weights(self.llama)}
            end["rates"] = set(self.lr_schedulers().get_last_lr())

    saving = ModelCheckpoint(f"{job.folder}/saves", every_n_train_steps=job.save_at or 1000, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=lightning_strategy(job),
        plugins=[] if job.strategy == "plain" else [TorchElasticEnvironment()],
        max_steps=job.stop_at,
        callbacks=[saving],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(range(STEPS_IN_EPOCH))
    trainer.fit(Task(), data, ckpt_path=job.resume, weights_only=False)
    return end


def work(rank: int, job: Job, store: str) -> None:
    if job.strategy != "plain":
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.ranks, "LOCAL_WORLD_SIZE": job.ranks}
        os.environ.update({name: str(value) for name, value in places.items()})
        # The libraries want an address, but the ranks meet through a file.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), job.ranks, rank)
    end = run_verl(job) if job.trainer == "verl" else run_lightning(job)
    if rank == 0:
        torch.save(end, Path(job.folder, "end.pt"))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    jobs = [Job(**fields) for fields in json.loads(sys.argv[1])]
    if any(job.trainer == "verl" for job in jobs):
        verl_manager()
    if any(job.trainer == "lightning" for job in jobs):
        importlib.import_module("lightning")
    if any(job.strategy == "deepspeed" for job in jobs):
        importlib.import_module("deepspeed")
    for job in jobs:
        print(job, file=sys.stderr, flush=True)
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(work, (job, f"{scratch}/store"), job.ranks, start_method="fork")
