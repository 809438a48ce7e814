"""One of two ranks that load a published model into FSDP2's shards, and train it beside an unsharded copy."""

import copy
import os
import sys
from pathlib import Path

import reslice
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

FOLDER = Path(sys.argv[1])
# The vocabulary and the experts do not divide between two ranks.
CONFIG = transformers.MixtralConfig(
    vocab_size=37,
    hidden_size=16,
    intermediate_size=12,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_local_experts=3,
    tie_word_embeddings=True,
)
TOKENS = torch.arange(12).reshape(2, 6)


def sharded(device, mesh):
    with torch.device(device):
        model = transformers.MixtralForCausalLM(CONFIG)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def losses(model, optimizer):
    found = []
    for _ in range(2):
        optimizer.zero_grad()
        found.append(model(TOKENS, labels=TOKENS, use_cache=False).loss)
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()


def check(model, truth, *, has_run):
    optimizer, progress = torch.optim.SGD(model.parameters(), 0.5), []
    if has_run:
        # A forward pass with no backward pass leaves the root's weights gathered.
        with torch.no_grad():
            model(TOKENS)
    reslice.load_into(model, FOLDER / "published", progress=lambda *it: progress.append(it))
    own_bytes = sum(it.to_local().nbytes for it in model.parameters())
    assert progress[-1] == (own_bytes, own_bytes)
    whole = {name: it.full_tensor() for name, it in model.state_dict().items()}
    torch.testing.assert_close(whole, dict(truth.state_dict()), rtol=0, atol=0)
    plain = copy.deepcopy(truth)
    torch.testing.assert_close(losses(model, optimizer), losses(plain, torch.optim.SGD(plain.parameters(), 0.5)))


def check_placements(mesh):
    """Those of tensor parallelism, and of FSDP2 on top of it."""
    placements = [Replicate(), Shard(1), _StridedShard(0, split_factor=2), Shard(0)]
    shapes = [(3, 5), (3, 5), (8, 3), (1, 4)]
    truth = {str(place): torch.rand(shape) for place, shape in enumerate(shapes)}
    file = FOLDER / f"placed{dist.get_rank()}.safetensors"
    reslice.save(truth, file)
    pairs = zip(shapes, placements, strict=True)
    model = torch.nn.ParameterList(distribute_tensor(torch.zeros(shape), mesh, [it]) for shape, it in pairs)
    reslice.load_into(model, file)
    torch.testing.assert_close({name: it.full_tensor() for name, it in model.state_dict().items()}, truth)


def main():
    dist.init_process_group("gloo", f"file://{FOLDER}/rendezvous", rank=int(os.environ["RANK"]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    truth = transformers.MixtralForCausalLM(CONFIG)
    truth.save_pretrained(FOLDER / "published")
    dist.barrier()

    check(sharded("meta", mesh), truth, has_run=False)
    check(sharded("cpu", mesh), truth, has_run=True)
    check_placements(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
