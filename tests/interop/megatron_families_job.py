"""Two gloo ranks that run Megatron Core's newer model families on the CPU, for test_megatron_families.py.

python megatron_families_job.py FOLDER

Each FOLDER/NAME has what reslice wrote: rank files in `tp2-pp1` and `tp1-pp2`, and `torch_dist`. The job loads each
strictly and leaves the logits beside it. It also saves the model itself, as `real-*`.
"""

import argparse
import copy
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron_job import run_rank, save_logits


class Norm(torch.nn.RMSNorm):
    """Stands in for Transformer Engine's norm, which alone can store its weight minus 1."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.offset = float(config.layernorm_zero_centered_gamma)

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.normalized_shape, self.weight + self.offset, self.eps)


class LatentAttention(DotProductAttention):
    """Megatron's plain attention does not take the two head sizes that latent attention hands it."""

    def __init__(self, config, k_channels=None, v_channels=None, **options):
        super().__init__(config, **options)
        self.hidden_size_per_partition = self.num_attention_heads_per_partition * config.v_head_dim


def stand_in_for_kernels():
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps, **__: Norm(config, hidden_size, eps)
    multi_latent_attention.HAVE_TE = False
    gated_delta_net.HAVE_FLA = True
    gated_delta_net.l2norm = lambda x, **_: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def layers_of(config, args):
    """Megatron builds a gated delta net only with Transformer Engine, so its plain layers are put together here."""
    block = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    pattern = getattr(args, "linear_attention_freq", None) or [0] * args.num_layers
    first = parallel_state.get_pipeline_model_parallel_rank() * len(block.layer_specs)
    for number, spec in enumerate(block.layer_specs):
        if getattr(args, "multi_latent_attention", False):
            spec.submodules.self_attention.submodules.core_attention = LatentAttention
        if pattern[first + number]:
            spec = block.layer_specs[number] = copy.deepcopy(spec)
            parts = gated_delta_net.GatedDeltaNetSubmodules(
                tensor_parallel.ColumnParallelLinear, WrappedTorchNorm, tensor_parallel.RowParallelLinear
            )
            spec.submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    return block


def build(args):
    """This rank's part of the model that `args` describes."""
    get = vars(args).get
    pp = args.pipeline_model_parallel_size
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        pp,
        expert_model_parallel_size=get("expert_model_parallel_size", 1),
        expert_tensor_parallel_size=get("expert_tensor_parallel_size"),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    kind = MLATransformerConfig if get("multi_latent_attention") else TransformerConfig
    own = {key: value for key, value in vars(args).items() if key in kind.__dataclass_fields__}
    own |= {
        "num_moe_experts": get("num_experts"),
        "gated_linear_unit": True,
        "activation_func": quick_gelu if get("quick_geglu") else torch.nn.functional.silu,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
    }
    config = kind(**own)
    # This chooses torch's own delta rule.
    config.deterministic_mode = bool(get("experimental_attention_variant"))
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return GPTModel(
        config,
        layers_of(config, args),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == pp - 1,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
    ).eval()


def load_rank_files(case, layout, rank_folder):
    content = torch.load(case / layout / "release" / rank_folder / "model_optim_rng.pt", weights_only=False)
    model = build(content["args"])
    model.load_state_dict(content["model"], strict=True)
    save_logits(model, case / f"{layout}.pt")


def load_torch_dist(case, **layout):
    folder = str(case / "torch_dist/release")
    common = dist_checkpointing.load_common_state_dict(folder)
    args = argparse.Namespace(**vars(common["args"]) | layout)
    model = build(args)
    # Without the save's content metadata, so that the model alone decides whether its layers are stacked.
    wanted = {"model": model.sharded_state_dict()}
    loaded, unused, absent = dist_checkpointing.load(wanted, folder, strict="return_all")
    assert not unused and not absent, (unused, absent)
    model.load_state_dict(loaded["model"], strict=True)
    return model, args


def save_torch_dist(model, args, folder, **metadata):
    folder = folder / "iter_0000020"
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    state = {"model": model.sharded_state_dict(metadata=metadata), "args": args, "iteration": 20}
    dist_checkpointing.save(state, str(folder))


def run_case(case):
    rank = dist.get_rank()
    load_rank_files(case, "tp2-pp1", f"mp_rank_{rank:02}")
    load_rank_files(case, "tp1-pp2", f"mp_rank_00_{rank:03}")
    model, args = load_torch_dist(case, tensor_model_parallel_size=1)
    save_logits(model, case / "torch_dist-tp1.pt")

    # Megatron does not cut experts that have biases.
    expert_tp = 1 if args.add_bias_linear else 2
    model, args = load_torch_dist(case, tensor_model_parallel_size=2, expert_tensor_parallel_size=expert_tp)
    save_logits(model, case / "torch_dist-tp2.pt")
    save_torch_dist(model, args, case / "real-torch_dist")
    save_torch_dist(model, args, case / "real-singleton", singleton_local_shards=True)

    ep = 2 if getattr(args, "num_experts", None) else 1
    layout = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": ep, "expert_tensor_parallel_size": 1}
    model, args = load_torch_dist(case, **layout)
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    expert_rank = parallel_state.get_expert_model_parallel_rank()
    name = f"mp_rank_{tp_rank:02}" + (f"_{expert_rank:03}" if ep > 1 else "")
    folder = case / "real-ranks/iter_0000020" / name
    folder.mkdir(parents=True)
    state = {"model": model.state_dict_for_save_checkpoint(), "args": args, "iteration": 20, "checkpoint_version": 3.0}
    torch.save(state, folder / "model_optim_rng.pt")


def run_cases(folder):
    stand_in_for_kernels()
    for case in sorted(folder.iterdir()):
        try:
            run_case(case)
        except Exception:  # noqa: BLE001
            # The other families still run, and this one's tests show the cause.
            (case / "error.txt").write_text(traceback.format_exc())


def main():
    with tempfile.TemporaryDirectory() as meeting_place:
        fork = multiprocessing.get_context("fork")
        work = (meeting_place, run_cases, Path(sys.argv[1]))
        ranks = [fork.Process(target=run_rank, args=(rank, *work)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
