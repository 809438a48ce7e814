"""Two gloo ranks that run megatron-core's GPT model on the CPU, for test_megatron.py.

python megatron_job.py save FOLDER    # a torch_dist save of each of MODELS at tp 2, and its logits
python megatron_job.py load FOLDER    # loads each FOLDER/NAME/tpT-ppP strictly, and saves its logits
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
COMMON = {
    "num_layers": 4,
    "hidden_size": 16,
    "ffn_hidden_size": 24,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 8,
    "max_position_embeddings": 8,
    "position_embedding_type": "rope",
    "rotary_base": 50000,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-3,
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "make_vocab_size_divisible_by": 16,
    "padded_vocab_size": 32,
    "transformer_impl": "local",
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 1,
}
MODELS = {
    "llama": {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
    "qwen2": {"add_qkv_bias": True, "untie_embeddings_and_output_weights": False},
    "qwen3": {"qk_layernorm": True},
    "mixtral": {"num_experts": 4, "moe_router_topk": 2},
    "qwen3_moe": {
        "num_experts": 4,
        "moe_router_topk": 2,
        "qk_layernorm": True,
        "moe_ffn_hidden_size": 12,
        "moe_router_pre_softmax": True,
    },
}


class OnCpu(torch.overrides.TorchFunctionMode):
    """Keeps on the CPU what Megatron would move to a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)


def stand_in_for_cuda():
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    cuda.synchronize = cuda.manual_seed = cuda.set_rng_state = lambda *_, **__: None
    cuda.Stream = cuda.current_stream = cuda.stream = cuda.Event = MagicMock()
    cuda.is_current_stream_capturing = lambda: False
    tensor_parallel.random._set_cuda_rng_state = lambda *_, **__: None
    moe_utils.te_general_gemm = None


def build(args):
    """This rank's part of the model that `args` describes."""
    get = vars(args).get
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    own = {key: value for key, value in vars(args).items() if key in TransformerConfig.__dataclass_fields__}
    config = TransformerConfig(
        **own,
        num_moe_experts=get("num_experts"),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return GPTModel(
        config,
        get_gpt_layer_local_spec(get("num_experts"), qk_layernorm=get("qk_layernorm", False), normalization="RMSNorm"),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == pp - 1,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
        rope_scaling=get("use_rope_scaling", False),
        rope_scaling_factor=get("rope_scaling_factor", 8.0),
    ).eval()


def save_logits(model, file):
    length, hidden = TOKENS.shape[1], [None]
    mask = torch.ones(1, 1, length, length).triu(1).bool()
    group = parallel_state.get_pipeline_model_parallel_group()
    for rank in dist.get_process_group_ranks(group):
        if rank == dist.get_rank():
            model.set_input_tensor(hidden[0])
            with torch.no_grad():
                hidden = [model(TOKENS, torch.arange(length)[None], mask)]
        dist.broadcast_object_list(hidden, rank, group)
    if dist.get_rank() == 0:
        torch.save(hidden[0], file)


def save(folder):
    for name, settings in MODELS.items():
        args = argparse.Namespace(**COMMON | settings)
        model = build(args)
        for index, (key, parameter) in enumerate(model.named_parameters()):
            is_cut = getattr(parameter, "tensor_model_parallel", False)
            torch.manual_seed(2 * index + dist.get_rank() * is_cut)
            parameter.data.normal_(1.0 if "layernorm" in key else 0.0, 0.3)
        step = folder / name / "torch_dist/iter_0000020"
        step.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        state = {"model": model.sharded_state_dict(), "args": args, "iteration": 20, "checkpoint_version": 3.0}
        dist_checkpointing.save(state, str(step))
        save_logits(model, folder / name / "logits.pt")


def load(folder):
    for root in sorted(folder.glob("*/tp?-pp?")):
        tp, pp = map(int, re.findall(r"\d", root.name))
        tracker = (root / "latest_checkpointed_iteration.txt").read_text()
        step = tracker if tracker == "release" else f"iter_{int(tracker):07}"
        rank = f"mp_rank_{dist.get_rank() % tp:02}" + (f"_{dist.get_rank() // tp:03}" if pp > 1 else "")
        content = torch.load(root / step / rank / "model_optim_rng.pt", weights_only=False)
        model = build(content["args"])
        model.load_state_dict(content["model"], strict=True)
        save_logits(model, root.with_suffix(".pt"))


def run_rank(rank, meeting_place, work, folder):
    dist.init_process_group("gloo", f"file://{meeting_place}/store", rank=rank, world_size=2)
    stand_in_for_cuda()
    with OnCpu():
        work(folder)
    dist.barrier()


def main():
    work, folder = {"save": save, "load": load}[sys.argv[1]], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as meeting_place:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, meeting_place, work, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
