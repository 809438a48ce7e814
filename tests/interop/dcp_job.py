"""FSDP2 jobs on CPU ranks, for test_dcp.py.

    python dcp_job.py save FOLDER RANKS      trains, and saves in many ways under FOLDER/saved
    python dcp_job.py resume FOLDER RANKS    loads what lies under FOLDER/resharded

Each scenario leaves its whole tensors in FOLDER/PHASE-SCENARIO.pt, gathered by torch's own collectives.
"""

import os
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaForCausalLM

STEPS = 2


class Net(nn.Module):
    """Has tied weights, rows that do not divide, empty shards, a tensor with no elements and a scalar."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(13, 6)
        self.up = nn.Linear(6, 12)
        self.down = nn.Linear(12, 6, bias=False)
        self.head = nn.Linear(6, 13, bias=False)
        self.head.weight = self.embed.weight
        self.score = nn.Linear(6, 1)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("scale", torch.randn(()))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.down(self.up(self.embed(tokens)).relu())
        return self.head(hidden).square().mean() + self.score(hidden).square().mean()


class Job:
    """A sharded model with its optimizer and scheduler. As a `Stateful`, it nests them as PyTorch's tutorial does."""

    def __init__(self, seed: int, named: bool = False, **mesh_sizes: int) -> None:
        mesh_sizes = mesh_sizes or {"dp": dist.get_world_size()}
        mesh = init_device_mesh("cpu", tuple(mesh_sizes.values()), mesh_dim_names=tuple(mesh_sizes))
        self.model = Net(seed)
        # The ranks of one tensor-parallel group must see the same data, or their replicas drift apart.
        self.data_rank = dist.get_rank() // mesh_sizes.get("tp", 1)
        if "tp" in mesh_sizes:
            parallelize_module(self.model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            mesh = mesh["dp"]
        fully_shard(self.model, mesh=mesh)
        parameters = [(name, it) if named else it for name, it in self.model.named_parameters()]
        groups = [{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": seed / 100}]
        self.optimizer = torch.optim.AdamW(groups, lr=seed / 1000)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)

    def train(self) -> "Job":
        for step in range(STEPS):
            self.model(torch.arange(8).view(2, 4) + self.data_rank + step).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def state_dict(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict) -> None:
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
        self.scheduler.load_state_dict(state["scheduler"])


def whole(tensors: dict) -> dict:
    return {name: (it.full_tensor() if isinstance(it, DTensor) else it).detach() for name, it in tensors.items()}


def gathered(model: nn.Module, optimizer: torch.optim.Optimizer, **progress: object) -> dict:
    moments = {
        f"optimizer.{name}.{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state[parameter].items()
    }
    groups = [{key: group[key] for key in ("lr", "betas", "weight_decay")} for group in optimizer.param_groups]
    return {"model": whole(model.state_dict()), "optimizer": whole(moments), "groups": groups, **progress}


def plain(folder: Path, resume: bool) -> dict:
    """VeOmni's arrangement, with the step as a key and a side file for each rank."""
    job, extra = Job(20 if resume else 1), folder / f"extra_state/extra_state_rank_{dist.get_rank()}.pt"
    model, optimizer = get_state_dict(job.model if resume else job.train().model, job.optimizer)
    state = {"model": model, "optimizer": optimizer, "step": 0 if resume else STEPS}
    if resume:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=state["optimizer"])
        job.scheduler.load_state_dict(torch.load(extra))
    else:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=3))
        extra.parent.mkdir(exist_ok=True)
        torch.save(job.scheduler.state_dict(), extra)
    return gathered(job.model, job.optimizer, step=state["step"], epoch=job.scheduler.last_epoch)


def stateful(folder: Path, resume: bool, **mesh_sizes: int) -> dict:
    job = Job(20) if resume else Job(2, **mesh_sizes).train()
    if resume:
        dcp.load({"app": job}, checkpoint_id=folder)
    elif "replicate" in mesh_sizes:
        dcp.save({"app": job}, checkpoint_id=folder, use_collectives=False)
    else:
        dcp.async_save({"app": job}, checkpoint_id=folder).result()
    return gathered(job.model, job.optimizer, epoch=job.scheduler.last_epoch)


def with_accelerate(folder: Path, resume: bool, use_dcp: bool) -> dict:
    job = Job(20) if resume else Job(3).train()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = accelerate.Accelerator(cpu=True)
    if resume:
        load_fsdp_model(plugin, accelerator, job.model, str(folder))
        load_fsdp_optimizer(plugin, accelerator, job.optimizer, job.model, str(folder))
    else:
        save_fsdp_model(plugin, accelerator, job.model, str(folder), use_dcp=use_dcp)
        save_fsdp_optimizer(plugin, accelerator, job.optimizer, job.model, str(folder), use_dcp=use_dcp)
    return gathered(job.model, job.optimizer)


def rank_files(folder: Path, resume: bool) -> dict:
    """verl's names. The actor has FSDP with tensor parallelism, and the critic HSDP and a numbered optimizer."""
    if resume:
        actor, critic = Job(20, named=True), Job(21).train()
        model, optimizer = get_state_dict(actor.model, actor.optimizer)
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "actor")
        set_state_dict(actor.model, actor.optimizer, model_state_dict=model, optim_state_dict=optimizer)
        state = {"model": critic.model.state_dict(), "optimizer": critic.optimizer.state_dict()}
        dcp.load(state, checkpoint_id=folder / "critic")
    else:
        actor, critic = Job(4, named=True, dp=2, tp=2).train(), Job(5, replicate=2, shard=2).train()
        for role, job in [("actor", actor), ("critic", critic)]:
            (folder / role).mkdir(parents=True, exist_ok=True)
            for kind, part in [("model", job.model), ("optim", job.optimizer)]:
                torch.save(part.state_dict(), folder / role / f"{kind}_world_size_4_rank_{dist.get_rank()}.pt")
    critic_state = gathered(critic.model, critic.optimizer)
    return gathered(actor.model, actor.optimizer, critic=critic_state["model"] | critic_state["optimizer"])


def odd_shards(folder: Path, resume: bool) -> dict:
    """Rank files with ShardedTensors, a mesh in another order, and one that leaves ranks out."""
    torch.manual_seed(resume)
    tensors = {name: torch.randn(7, 10) for name in ("rows", "columns", "shuffled", "partial", "twice")}
    if resume:
        dcp.load({"model": tensors}, checkpoint_id=folder)
        return {"model": tensors}
    ranks = [f"rank:{rank}/cpu" for rank in (2, 0, 3, 1)]
    meshes = {
        "shuffled": (DeviceMesh("cpu", [[0, 2], [1, 3]]), [Shard(1), Shard(0)]),
        "partial": (DeviceMesh("cpu", [1, 3]), [Shard(-1)]),
        "twice": (DeviceMesh("cpu", [[0, 1], [2, 3]]), [Shard(0), Shard(0)]),
    }
    state = {name: distribute_tensor(tensors[name], *how) for name, how in meshes.items()}
    for dim, name in enumerate(["rows", "columns"]):
        state[name] = _shard_tensor(tensors[name], ChunkShardingSpec(dim, ranks))
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_4_rank_{dist.get_rank()}.pt")
    return {"model": tensors}


class Lit(lightning.LightningModule):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.net = Net(seed)

    def configure_model(self) -> None:
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def with_lightning(folder: Path, resume: bool) -> dict:
    module, ranks = Lit(20 if resume else 6), dist.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1),
        plugins=[TorchElasticEnvironment()],
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(torch.arange(96).view(24, 4) % 13, batch_size=2)
    trainer.fit(module, data, ckpt_path=folder if resume else None)
    if not resume:
        trainer.save_checkpoint(folder)
    return gathered(module, trainer.optimizers[0], step=trainer.global_step)


def from_hugging_face(folder: Path, resume: bool) -> dict:
    torch.manual_seed(resume)
    config = transformers.LlamaConfig(
        vocab_size=19, hidden_size=8, intermediate_size=11, num_hidden_layers=2, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).bfloat16()
    if resume:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        dcp.load({"app": {"model": model.state_dict()}}, checkpoint_id=folder)
    else:
        model.save_pretrained(folder, max_shard_size=1000)
    return {"model": whole(model.state_dict())}


SCENARIOS = {
    "plain": plain,
    "async": lambda folder, resume: stateful(folder, resume, dp=2, tp=2),
    "per-rank-metadata": lambda folder, resume: stateful(folder, resume, replicate=2, shard=2),
    "accelerate": lambda folder, resume: with_accelerate(folder, resume, use_dcp=True),
    "accelerate-per-rank": lambda folder, resume: with_accelerate(folder, resume, use_dcp=False),
    "rank-files": rank_files,
    "odd-shards": odd_shards,
    "hugging-face": from_hugging_face,
    "last.ckpt": with_lightning,
}


def work(rank: int, ranks: int, store: str, phase: str, root: Path) -> None:
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    # The libraries want an address, but the ranks meet through a file.
    os.environ.update({name: str(value) for name, value in places.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), ranks, rank)
    resume = phase == "resume"
    for name, scenario in SCENARIOS.items():
        state = scenario(root / ("resharded" if resume else "saved") / name, resume)
        if rank == 0:
            torch.save(state, root / f"{phase}-{name}.pt")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    phase, root, ranks = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            work, (ranks, f"{scratch}/store", phase, root), ranks, start_method="fork"
        )
