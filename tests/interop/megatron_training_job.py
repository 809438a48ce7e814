"""Megatron-LM's own argument parser, `load_checkpoint` and `save_checkpoint` on CPU ranks.

python megatron_training_job.py JOBS.json

JOBS.json lists jobs as {"ranks": N, "flags": [...], "result": FILE}. A job with `--save` takes a step from seeded
weights and saves it; any other job loads. Each leaves what its ranks then hold in FILE, under the names of a model on
one rank. The imports are slow, so they are done once, and every rank is forked.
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
from megatron.core.utils import unwrap_model
from megatron.training import arguments, checkpointing, get_args, initialize, training

TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
STEP = 20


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
    shape = list(param.shape)
    if not getattr(param, "tensor_model_parallel", False):
        return name, shape, torch.arange(param.numel()).view(shape)
    size = mpu.get_tensor_model_parallel_world_size()
    parts = 2 if get_args().swiglu and "linear_fc1" in name else 1
    shape[param.partition_dim] *= size
    blocks = torch.arange(param.numel() * size).view(shape).chunk(parts * size, param.partition_dim)
    return name, shape, torch.cat(blocks[mpu.get_tensor_model_parallel_rank() :: size], param.partition_dim)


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


def train_and_save(held, model, optimizer, schedule):
    for param, name, shape, where in held:
        param.data.copy_(name.endswith("norm.weight") + seeded(name, shape, where))
        param.main_grad.copy_(seeded(f"{name}.grad", shape, where))
    optimizer.reload_model_params()
    schedule.step(1)
    optimizer.step()
    checkpointing.save_checkpoint(STEP, model, optimizer, schedule, 0)


def one_rank(flags):
    stand_in_for_cuda()
    sys.argv = ["pretrain_gpt.py", *flags]
    args = arguments.parse_and_validate_args()
    initialize.initialize_megatron(allow_no_cuda=True)
    # With --load, this calls load_checkpoint.
    model, optimizer, schedule = training.setup_model_and_optimizer(ModelType.encoder_or_decoder, build_chunk)
    chunks = unwrap_model(model)
    held = [(param, *placement(chunk, name, param)) for chunk in chunks for name, param in chunk.named_parameters()]
    if args.save:
        train_and_save(held, model, optimizer, schedule)

    optimizers = getattr(optimizer, "chained_optimizers", [optimizer])
    states = {id(param): state for each in optimizers for param, state in each.optimizer.state.items()}
    pieces = []
    for param, name, shape, where in held:
        pieces.append((name, shape, where, param.data.clone()))
        state = states.get(id(getattr(param, "main_param", param)), {})
        pieces += [(f"{name}.{key}", shape, where, state[key]) for key in ("exp_avg", "exp_avg_sq") if key in state]
    return {"pieces": pieces, "logits": logits(chunks), "iteration": args.iteration}


def main():
    for job in json.loads(Path(sys.argv[1]).read_text()):
        print("job:", *job["flags"], file=sys.stderr, flush=True)
        ranks = launch(job["ranks"], ".", one_rank, job["flags"])
        tensors = assemble(piece for rank in ranks for piece in rank["pieces"])
        torch.save(
            {"tensors": tensors, "logits": ranks[0]["logits"], "iteration": ranks[0]["iteration"]}, job["result"]
        )


if __name__ == "__main__":
    main()
