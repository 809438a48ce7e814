"""A Lightning job on CPU ranks, for test_lightning.py.

    python lightning_job.py FOLDER RANKS [CHECKPOINT]

Without CHECKPOINT it saves FOLDER/last.ckpt midway, as a sharded folder; with one, it resumes from that. One rank runs
without a sharded strategy. FOLDER/midway.pt and FOLDER/end.pt get the whole state at those two steps.
"""

import os
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

STEPS_IN_EPOCH = 2


class Task(lightning.LightningModule):
    """Its groups are not in the model's order, and its layers have one shape, so swapped moments would load."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))

    def configure_model(self) -> None:
        if self.trainer.world_size > 1:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch).square().mean()

    def configure_optimizers(self) -> dict:
        groups = [{"params": self.model[2].parameters(), "lr": 0.02}, {"params": self.model[0].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Record(lightning.Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_epoch_start(self, trainer: lightning.Trainer, task: Task) -> None:
        if trainer.current_epoch == 1:
            self.record(trainer, task, "midway.pt")

    def on_train_end(self, trainer: lightning.Trainer, task: Task) -> None:
        self.record(trainer, task, "end.pt")

    def record(self, trainer: lightning.Trainer, task: Task, file: str) -> None:
        optimizer = trainer.optimizers[0]
        tensors = dict(task.state_dict())
        for name, parameter in task.named_parameters():
            tensors |= {f"{name}.{key}": value for key, value in optimizer.state[parameter].items()}
        state = {name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in tensors.items()}
        state["global_step"] = trainer.global_step
        state["rates"] = [group["lr"] for group in optimizer.param_groups]
        state["scheduler_step"] = trainer.lr_scheduler_configs[0].scheduler.last_epoch
        if trainer.is_global_zero:
            torch.save(state, self.folder / file)


class SaveMidway(lightning.Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: Task) -> None:
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self.folder / "last.ckpt")


def work(rank: int, ranks: int, store: str, folder: Path, checkpoint: str | None) -> None:
    sharding = {}
    if ranks > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in places.items()})
        # The libraries want an address, but the ranks meet through a file.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), ranks, rank)
        sharding = {"strategy": ModelParallelStrategy(ranks, 1), "plugins": [TorchElasticEnvironment()]}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_epochs=2,
        callbacks=[Record(folder)] if checkpoint else [Record(folder), SaveMidway(folder)],
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **sharding,
    )
    # Every rank has the same batches, so the number of ranks does not change the run.
    samples = torch.linspace(-1, 1, STEPS_IN_EPOCH * 6).view(-1, 3)
    data = torch.utils.data.DataLoader(samples, batch_size=2)
    trainer.fit(Task(seed=2 if checkpoint else 1), data, ckpt_path=checkpoint)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    checkpoint = sys.argv[3] if len(sys.argv) > 3 else None
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (ranks, f"{scratch}/store", folder, checkpoint)
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
