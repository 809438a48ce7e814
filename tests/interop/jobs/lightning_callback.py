"""One of two CPU ranks that train under Lightning and DeepSpeed, with ConvertAfterSaveCallback.

Rank 0 saves the live weights at the end of each job to FOLDER/JOB/final.pt.
"""

import importlib
import os
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from reslice.compat.zero import ConvertAfterSaveCallback

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])


def train(package, stage, saver, callback):
    pl, folder = importlib.import_module(package), FOLDER / package

    class OnCpu(pl.strategies.DeepSpeedStrategy):
        """The stock strategy insists on CUDA."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def validation_step(self, batch, index):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    environment = importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=4,
        precision="bf16-true",
        logger=False,
        enable_progress_bar=False,
        strategy=OnCpu(config=config, cluster_environment=environment, process_group_backend="gloo"),
        callbacks=[ConvertAfterSaveCallback(folder, *callback), pl.callbacks.ModelCheckpoint(folder, **saver)],
    )
    torch.manual_seed(0)
    task, data = Task(), torch.utils.data.DataLoader(torch.rand(4, 5))
    trainer.fit(task, data, data)
    final = {name: safe_get_full_fp32_param(parameter) for name, parameter in task.named_parameters()}
    if RANK == 0:
        torch.save(final, folder / "final.pt")


def main():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo alone, so that nothing is compiled.
    torch.distributed.init_process_group("gloo", init_method=f"file://{FOLDER}/meeting", rank=RANK, world_size=2)
    deepspeed.init_distributed("gloo")
    train("lightning.pytorch", 2, {"save_last": True}, (1,))
    train("pytorch_lightning", 3, {}, (2, False))
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
