"""Megatron-LM's own argument parser, `load_checkpoint` and `save_checkpoint` on CPU ranks.

python megatron_training_job.py JOBS.json

JOBS.json lists jobs as {"ranks": N, "flags": [...], "result": FILE}. A job with `--save` takes a step from seeded
weights and saves it; any other job loads. Each leaves what its ranks then hold in FILE, under the names of a model on
one rank. The imports are slow, so they are done once, and every rank is forked.

A job may also have "is_trial", to save another run at its first step, and "has_logits": false, to skip a forward pass.
"""

# ruff: noqa: E402

import json
import multiprocessing
import os
import re
import sys
import warnings
import zlib
from pathlib import Path
from unittest.mock import MagicMock

warnings.simplefilter("ignore")
os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", TORCHDYNAMO_DISABLE="1")
# These two need triton.
sys.modules["megatron.core.transformer.custom_layers.batch_invariant_kernels"] = MagicMock()
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()
sys.path.insert(0, str(Path(__file__).parents[1] / "corpus/megatron"))

import torch
import torch.distributed as dist
from make_common import assemble, launch
from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import unwrap_model
from megatron.training import arguments, checkpointing, get_args, initialize, training

TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
STEP = 20
SETTINGS = ("lr", "weight_decay", "betas", "eps")


class OnCpu(torch.overrides.TorchFunctionMode):
    """Keeps on the CPU what Megatron would move to a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)


def stand_in_for_cuda():
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.device_count = lambda: 1
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    cuda.set_device = cuda.synchronize = cuda.manual_seed = cuda.set_rng_state = lambda *_, **__: None
    cuda.Stream = cuda.current_stream = cuda.stream = cuda.Event = MagicMock()
    cuda.is_current_stream_capturing = lambda: False
    sys.modules["megatron.core.tensor_parallel.random"]._set_cuda_rng_state = lambda *_, **__: None
    sys.modules["megatron.core.transformer.moe.moe_utils"].te_general_gemm = None
    arguments.get_device_arch_version = lambda: 9
    initialize._compile_dependencies = lambda *_, **__: None
    # A spawned writer would import Megatron again, without the stand-ins.
    torch.multiprocessing.get_context = lambda _=None: multiprocessing.get_context("fork")
    OnCpu().__enter__()


def stand_in_for_fused_adam():
    """Without Apex or Transformer Engine, the distributed optimizer cannot load even its own saves.

    torch's Adam has its step among each parameter's state. The loader wants to find that before the first step, and
    then in the files, although it has set it from the groups by then.
    """
    state_dict = DistributedOptimizer.state_dict
    set_state = DistributedOptimizer._set_main_param_and_optimizer_states

    def with_state(self):
        for master in (it for group in self.optimizer.param_groups for it in group["params"]):
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state.setdefault(master, {"step": torch.tensor(0.0), **moments})
        return state_dict(self)

    def with_step(self, param, tensors):
        step = self.optimizer.state[state_of(self, param)[0]]["step"]
        set_state(self, param, tensors | {"step": step})

    DistributedOptimizer.state_dict = with_state
    DistributedOptimizer._set_main_param_and_optimizer_states = with_step


def build_chunk(pre_process, post_process, vp_stage=None, config=None, pg_collection=None):
    """The model of Megatron-LM's `gpt_builders.py`, which the wheel leaves out."""
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    layer = get_gpt_layer_local_spec(normalization=args.normalization)
    mtp = get_gpt_mtp_block_spec(config, layer, False, vp_stage=vp_stage) if args.mtp_num_layers else None
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization=args.normalization, vp_stage=vp_stage),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        mtp_block_spec=mtp,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


def placement(chunk, name, param):
    """The parameter's name and shape in the whole model, and the flat positions that this rank holds."""
    if layer := re.match(r"(decoder\.layers\.)\d+", name):
        name = f"{layer[1]}{chunk.get_submodule(layer[0]).layer_number - 1}{name[layer.end() :]}"
    if getattr(param, "shared", False):
        name = "embedding.word_embeddings.weight"
    rank, size = mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()
    if expert := re.match(r"(.*\.local_experts\.)(\d+)", name):
        per_rank = get_args().num_experts // mpu.get_expert_model_parallel_world_size()
        name = f"{expert[1]}{mpu.get_expert_model_parallel_rank() * per_rank + int(expert[2])}{name[expert.end() :]}"
        rank, size = mpu.get_expert_tensor_parallel_rank(), mpu.get_expert_tensor_parallel_world_size()
    shape = list(param.shape)
    if not getattr(param, "tensor_model_parallel", False):
        return name, shape, torch.arange(param.numel()).view(shape)
    parts = 2 if get_args().swiglu and "linear_fc1" in name else 1
    shape[param.partition_dim] *= size
    blocks = torch.arange(param.numel() * size).view(shape).chunk(parts * size, param.partition_dim)
    return name, shape, torch.cat(blocks[rank::size], param.partition_dim)


def logits(chunks):
    length, hidden = TOKENS.shape[1], [None]
    mask = torch.ones(1, 1, length, length).triu(1).bool()
    group = mpu.get_pipeline_model_parallel_group()
    for chunk in chunks:
        for rank in dist.get_process_group_ranks(group):
            if rank == dist.get_rank():
                chunk.eval().set_input_tensor(hidden[0])
                with torch.no_grad():
                    hidden = [chunk(TOKENS, torch.arange(length)[None], mask)]
            dist.broadcast_object_list(hidden, rank, group)
    return hidden[0]


def seeded(name, shape, where):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return 0.3 * torch.randn(shape, generator=generator).view(-1)[where]


def train_and_save(held, model, optimizer, schedule, is_trial):
    run = "trial " if is_trial else ""
    for param, name, shape, where in held:
        param.data.copy_(name.endswith("norm.weight") + seeded(run + name, shape, where))
    optimizer.reload_model_params()
    # Adam's step, the job's and the scheduler's all differ, as after skipped steps.
    for _ in range(1 if is_trial else 3):
        for param, name, shape, where in held:
            param.main_grad.copy_(seeded(f"{run}{name}.grad", shape, where))
        schedule.step(get_args().global_batch_size)
        assert optimizer.step()[0]
    step = 1 if is_trial else STEP
    get_args().consumed_train_samples = step * get_args().global_batch_size
    checkpointing.save_checkpoint(step, model, optimizer, schedule, 0)


def state_of(optimizer, param):
    """The master that this rank updates for `param`, and which flat range of `param` that is."""
    if not hasattr(optimizer, "model_param_gbuf_map"):
        return getattr(param, "main_param", param), slice(None)
    if param not in optimizer.model_param_gbuf_map:
        return None, None
    group, place = optimizer.model_param_group_index_map[param]
    own = optimizer._get_model_param_range_map(param)["param"]
    return optimizer.optimizer.param_groups[group]["params"][place], slice(own.start, own.end)


def one_rank(job):
    stand_in_for_cuda()
    stand_in_for_fused_adam()
    sys.argv = ["pretrain_gpt.py", *job["flags"]]
    args = arguments.parse_and_validate_args()
    initialize.initialize_megatron(allow_no_cuda=True)
    # With --load, this calls load_checkpoint.
    model, optimizer, schedule = training.setup_model_and_optimizer(ModelType.encoder_or_decoder, build_chunk)
    chunks = unwrap_model(model)
    held = [(param, *placement(chunk, name, param)) for chunk in chunks for name, param in chunk.named_parameters()]
    if args.save:
        train_and_save(held, model, optimizer, schedule, job.get("is_trial"))

    pieces, settings = [], {}
    for param, name, shape, where in held:
        pieces.append((name, shape, where, param.data.clone()))
        for each in getattr(optimizer, "chained_optimizers", [optimizer]):
            master, own = state_of(each, param)
            if "exp_avg" not in (state := each.optimizer.state.get(master, {})):
                continue
            tensors = {"exp_avg": state["exp_avg"], "exp_avg_sq": state["exp_avg_sq"], "master": master.detach()}
            pieces += [(f"{name}.{key}", shape, where.reshape(-1)[own], it.clone()) for key, it in tensors.items()]
            group = next(it for it in each.optimizer.param_groups if any(master is other for other in it["params"]))
            settings[name] = {"step": float(state["step"])} | {key: group[key] for key in SETTINGS}
    counters = {"samples": args.consumed_train_samples, "scheduler": schedule.num_steps}
    counters["loss scale"] = optimizer.get_loss_scale().item()
    result = {"pieces": pieces, "settings": settings, "counters": counters, "iteration": args.iteration}
    return result | {"logits": logits(chunks) if job.get("has_logits", True) else None}


def main():
    for job in json.loads(Path(sys.argv[1]).read_text()):
        print("job:", *job["flags"], file=sys.stderr, flush=True)
        ranks = launch(job["ranks"], ".", one_rank, job)
        tensors = assemble(piece for rank in ranks for piece in rank.pop("pieces"))
        settings = {name: own for rank in ranks for name, own in rank["settings"].items()}
        torch.save(ranks[0] | {"tensors": tensors, "settings": settings}, job["result"])


if __name__ == "__main__":
    main()
