"""Make the fsdp cases: one torch.save file for each rank, holding DTensors or ShardedTensors.

    python make.py [CASE...]

Forks its own gloo ranks on the CPU. With no CASE it makes them all. Needs torch 2.13, transformers and verl.
"""

# ruff: noqa: E402

import sys
from pathlib import Path
from unittest.mock import Mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "dcp"))

import os

import torch
import torch.distributed as dist
from make_common import (
    FROM_LIVE,
    FROM_UNSHARDED,
    case,
    converts,
    finish,
    fsdp2,
    latest,
    main,
    mesh,
    refuses,
    whole,
    write_text,
)
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

NAMED_AS_VERL = "Each rank's state_dict went through torch.save, under verl's file names."


def save_ranks(state, folder="input", kind="model"):
    os.makedirs(folder, exist_ok=True)
    torch.save(state, rank_file(dist.get_rank(), folder, kind))


def rank_file(rank, folder="input", kind="model"):
    return f"{folder}/{kind}_world_size_{dist.get_world_size()}_rank_{rank}.pt"


@case(3)
def packed_gate_up():
    from torch.distributed.tensor.placement_types import _StridedShard

    torch.manual_seed(65)
    truth = {"mlp.gate_up.weight": torch.randn(12, 5), "mlp.down.weight": torch.randn(5, 6)}
    how = {"mlp.gate_up.weight": _StridedShard(0, split_factor=2), "mlp.down.weight": Shard(1)}
    line = mesh(tp=3)
    save_ranks({name: distribute_tensor(t, line, [how[name]]) for name, t in truth.items()})
    finish(
        "A _StridedShard on its own: a rank holds two separate runs of rows, one from each half.",
        f"distribute_tensor. {NAMED_AS_VERL} {FROM_UNSHARDED}",
        [converts()],
        model=truth,
    )


@case(4)
def hsdp_replicas():
    torch.manual_seed(66)
    truth = {"fc.weight": torch.randn(4, 3), "ignored.weight": torch.randn(3), "bn.running_mean": torch.zeros(3)}
    grid = mesh(ddp=2, fsdp=2)
    for folder, drifted, rank in [("input", None, None), ("shard", "fc.weight", 2), ("plain", "ignored.weight", 0)]:
        state = {name: tensor.clone() for name, tensor in truth.items()}
        state["fc.weight"] = distribute_tensor(state["fc.weight"], grid, [Replicate(), Shard(0)])
        state["bn.running_mean"] += dist.get_rank()
        if dist.get_rank() == rank:
            state[drifted] = state[drifted] * 2
        save_ranks(state, folder)
    finish(
        "Each shard is on two ranks, and a buffer differs on all. In `shard` and `plain`, a weight's replicas differ.",
        f"distribute_tensor. {NAMED_AS_VERL} {FROM_UNSHARDED}",
        [
            converts(),
            refuses(["fc.weight", "--allow damaged"], src="shard"),
            refuses(["ignored.weight", "--allow damaged"], src="plain"),
            converts("model", "--allow", "damaged", src="shard"),
        ],
        model=truth,
    )


@case(2)
def verl_run():
    import transformers
    import verl

    sys.modules["verl.utils.checkpoint.checkpoint_handler"] = Mock()  # unused; it imports verl's whole trainer
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    torch.manual_seed(63)
    config = transformers.LlamaConfig(
        vocab_size=19,
        hidden_size=8,
        intermediate_size=11,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=False,
        architectures=["LlamaForCausalLM"],
    )
    model, expected = fsdp2(transformers.LlamaForCausalLM(config)), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    manager = FSDPCheckpointManager(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer))
    for step in (9, 10):
        tokens = torch.randint(19, (2, 5))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        manager.save_checkpoint(f"input/global_step_{step}/actor", global_step=step)
        expected[f"step{step}"] = whole(model.state_dict())
    tracker, actor = "input/latest_checkpointed_iteration.txt", "input/global_step_10/actor"
    write_text(tracker, "10")
    finish(
        "A verl run: global_step_N/actor with model, optim and extra_state files; optimizer state has no names.",
        f"verl {verl.__version__} FSDPCheckpointManager on a fully_shard Llama; "
        f"the script wrote the tracker. {FROM_LIVE}",
        [
            latest("global_step_10"),
            converts("step10"),
            converts("step10", src=actor),
            converts("step9", "--step", "9"),
            converts("step10", src=actor, prepare={"remove": [f"{actor}/fsdp_config.json"]}),
            converts("optimizer", "--state", "optimizer", src=actor),
            {"args": ["convert", actor, "out/hf", "--to", "hf"], "tensors": {"out/hf/*.safetensors": "step10.json"}},
            latest("global_step_9", remove=[rank_file(1, actor)], write={tracker: "9"}),
            latest("global_step_9", truncate={rank_file(1, actor): 2000}, write={tracker: "9\n"}),
        ],
        optimizer=whole(
            {
                f"state.{index}.{key}": value
                for index, parameter in enumerate(model.parameters())
                for key, value in optimizer.state[parameter].items()
            }
        ),
        **expected,
    )


if __name__ == "__main__":
    main(__file__)
