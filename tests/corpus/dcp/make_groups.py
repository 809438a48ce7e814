"""Makes groups/input: small saves whose optimizers have two groups, and two that must be refused. One process does."""

import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

INPUT = Path(__file__).parent / "groups" / "input"


def main() -> None:
    shutil.rmtree(INPUT, ignore_errors=True)
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in ("gate", "up", "down")})
    named = list(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": named[:2]}, {"params": named[2:], "lr": 0.5}])
    model["down"](model["gate"](torch.ones(2)) * model["up"](torch.ones(2))).sum().backward()
    optimizer.step()
    for name, flatten in (("nested", False), ("flattened", True)):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        weights, state = get_state_dict(model, optimizer, options=options)
        save({"model": weights, "optimizer": state, "step": 1}, name)

    save({"step": torch.tensor(1), "generator": model.state_dict()}, "no-model-key")

    # Under FSDP1, each rank's optimizer has a plain slice of a flat parameter.
    folder = INPUT / "fsdp1"
    folder.mkdir()
    for rank in range(2):
        flat = torch.nn.Parameter(torch.zeros(6))
        flat.grad = torch.full((6,), rank + 1.0)
        sliced = torch.optim.AdamW([flat])
        sliced.step()
        torch.save(model.state_dict(), folder / f"model_world_size_2_rank_{rank}.pt")
        torch.save(sliced.state_dict(), folder / f"optim_world_size_2_rank_{rank}.pt")


def save(state: dict, name: str) -> None:
    # The metadata records the folder as it is given, so that is relative.
    dcp.save(state, checkpoint_id=(INPUT / name).relative_to(Path.cwd()), no_dist=True)


if __name__ == "__main__":
    main()
