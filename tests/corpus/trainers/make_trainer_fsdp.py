"""Makes `trainer-fsdp`: the job of `zero/trainer-stage3-w2` under FSDP2, after one step.

Usage: PYTHONPATH=tests/corpus python tests/corpus/trainers/make_trainer_fsdp.py
"""

import os
import tempfile

os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")

import accelerate
import torch
import torch.distributed as dist
import transformers
from make_case import HERE, Case

ZERO_RUN = HERE.parent / "zero/trainer-stage3-w2/input/checkpoint-2"
WORLD = 2


def train(rank, store, weights):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    dist.init_process_group("gloo", f"file://{store}", world_size=WORLD, rank=rank)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(ZERO_RUN))
    arguments = transformers.TrainingArguments(
        "input",
        fsdp=True,
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"},
        max_steps=1,
        per_device_train_batch_size=1,
        report_to=[],
        ddp_backend="gloo",
        dataloader_pin_memory=False,
    )
    # accelerate shards only what it takes for a job on GPUs.
    vars(arguments.distributed_state).update(distributed_type=accelerate.DistributedType.MULTI_GPU)
    rows = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * WORLD
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if rank == 0:
        torch.save(whole, weights)


if __name__ == "__main__":
    about = "Trainer with FSDP2 and sharded state dicts: two DCP folders beside Trainer's own files."
    origin = f"transformers {transformers.__version__}, accelerate {accelerate.__version__}, on two ranks."
    with Case("trainer-fsdp", about, origin) as case, tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(train, (f"{scratch}/store", f"{scratch}/w"), WORLD, start_method="fork")
        case.converts("input", to=case.expect(torch.load(f"{scratch}/w")))
