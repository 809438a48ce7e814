"""Write the cases of Megatron's distributed optimizer.

Needs what make_megatron.py needs:

    PYTHONPATH=PATH/TO/Megatron-LM OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 python make_optimizer.py [CASE...]

A case is made only by the release of Megatron-LM that it names, so run this once for each release.
"""

# ruff: noqa: E402

import contextlib
import functools
import io
import logging
import multiprocessing
import re
import sys
from unittest.mock import MagicMock

sys.modules["grouped_gemm"] = MagicMock(__spec__=MagicMock())  # a CUDA kernel that only the forward pass calls

import make_rig as rig
import numpy
import torch
from make_common import assemble, describe, expect, fresh, gives, launch, refuses, seeded
from megatron.core import __version__, mpu
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.training import checkpointing, get_args, initialize, training

KEYS = {"param": "fp32_param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
STATE = ("--state", "optimizer", "--include", "*.exp_avg*", "--include", "*param")
TIED = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
LLAMA = TIED + "--untie-embeddings-and-output-weights "
MOE = LLAMA + "--num-experts 4 --moe-router-topk 2 "
STEPS = 3
FOLDER = f"input/iter_{STEPS:07}"


def pieces(chunk, name, param):
    """For each whole tensor that a parameter has a part of: name, shape, flat positions there, flat positions here."""
    here = torch.arange(param.numel())
    whole_name, shape, there = rig.placement(chunk, name, param)
    if not (grouped := re.fullmatch(r"(.*mlp)\.experts\.weight([12])", name)):
        return [(whole_name, shape, there.reshape(-1), here)]
    numbers, first = chunk.get_submodule(grouped[1]).local_expert_indices, grouped[2] == "1"
    hidden, ffn, size = get_args().hidden_size, get_args().ffn_hidden_size, mpu.get_tensor_model_parallel_world_size()
    shape, parts = ([2 * ffn, hidden], 2) if first else ([hidden, ffn], 1)
    blocks = torch.arange(shape[0] * shape[1]).view(shape).chunk(parts * size, 1 - first)
    there = torch.cat(blocks[mpu.get_tensor_model_parallel_rank() :: size], 1 - first)
    here = here.view(len(numbers), *there.T.shape).mT  # as the forward pass views it, transposed
    stem = whole_name.rpartition(".")[0]
    return [
        (f"{stem}.local_experts.{n}.linear_fc{grouped[2]}.weight", shape, there.reshape(-1), here[e].reshape(-1))
        for e, n in enumerate(numbers)
    ]


def one_rank(flags, form):
    rig.stand_in_for_cuda()
    torch.cuda.get_device_capability = lambda: (9, 0)
    numpy.product = numpy.prod  # 0.15 calls it by a name that NumPy 2 dropped
    filesystem_async._get_write_results_queue = multiprocessing.get_context("fork").Queue  # spares a new interpreter
    sys.argv = ["pretrain_gpt.py", *flags.split()]
    usual = checkpointing._build_sharded_state_dict_metadata
    checkpointing._build_sharded_state_dict_metadata = lambda *a, **k: (
        usual(*a, **k) | ({"distrib_optim_sharding_type": form} if form == "dp_zero_gather_scatter" else {})
    )  # no flag asks for it
    with contextlib.redirect_stdout(io.StringIO()):
        logging.disable(logging.WARNING)
        initialize.initialize_megatron(allow_no_cuda=True)
        provider = functools.partial(rig.model_provider, rig.gpt_builder)
        model, optimizer, schedule = training.setup_model_and_optimizer(provider, rig.ModelType.encoder_or_decoder)
        held = [
            (p, *piece) for c in rig.unwrap_model(model) for n, p in c.named_parameters() for piece in pieces(c, n, p)
        ]
        for param, name, shape, there, here in held:
            centre = 1.0 if name.endswith("norm.weight") else 0.0
            param.data.view(-1)[here] = (centre + seeded(name, shape).view(-1)[there]).to(param.dtype)
        optimizer.reload_model_params()
        for step in range(STEPS):
            for param, name, shape, there, here in held:
                param.main_grad.view(-1)[here] = (
                    seeded(f"{name}{step}", shape).view(-1)[there].to(param.main_grad.dtype)
                )
            schedule.step(get_args().global_batch_size)
            assert optimizer.step()[0]
        torch.use_deterministic_algorithms(True)  # Padding that Megatron leaves uninitialised then holds NaN.
        checkpointing.save_checkpoint(STEPS, model, optimizer, schedule, 0)
    weights, state = [(n, s, there, p.data.view(-1)[here]) for p, n, s, there, here in held], []
    for inner in optimizer.chained_optimizers:
        for param, name, shape, there, here in held:
            if param in inner.model_param_gbuf_map:
                own = inner._get_model_param_range_map(param)["param"]
                mine, live = (here >= own.start) & (here < own.end), inner._get_main_param_and_optimizer_states(param)
                state += [
                    (f"optimizer.{name}.{new}", shape, there[mine], live[old].detach()[here[mine] - own.start])
                    for old, new in KEYS.items()
                ]
    return weights, state


def stacked(tensors):
    """The tensors under torch_dist's keys: experts, and then layers, stacked on a first axis."""
    for pattern, to in (r"local_experts\.(\d+)\.", "experts."), (r"layers\.(\d+)\.", "layers."):
        runs = {}
        for name, tensor in tensors.items():
            number = re.search(pattern, name)
            runs.setdefault(re.sub(pattern, to, name), {})[number and int(number[1])] = tensor
        tensors = {
            name: run[None] if None in run else torch.stack([run[i] for i in sorted(run)]) for name, run in runs.items()
        }
    return {
        name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
            "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
        ): tensor
        for name, tensor in tensors.items()
    }


def run(case, form, flags, *, tp=1, pp=1, ep=1, dp=1, layers=2, hidden=8, heads=2, groups=2, ffn=10, vocab=23):
    """Run one job, which saves in `case`. Return its whole weights and its whole optimizer state."""
    flags = f"""
        --tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --expert-model-parallel-size {ep}
        --num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads}
        --kv-channels 4 --ffn-hidden-size {ffn}
        --group-query-attention --num-query-groups {groups} --tokenizer-type NullTokenizer --vocab-size {vocab - 1}
        --make-vocab-size-divisible-by 4 --seq-length 8 --max-position-embeddings 8 --micro-batch-size 1
        --global-batch-size 24 --train-iters 100 --lr 0.01 --clip-grad 0 --save input --save-interval 10 --no-save-rng
        --ckpt-format {"torch" if form == "torch" else "torch_dist"} --use-distributed-optimizer
        --transformer-impl local --use-cpu-initialization --distributed-backend gloo
        --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm --no-one-logger {flags}"""
    flags += {
        "fully_reshardable": " --dist-ckpt-optim-fully-reshardable",
        "fully_sharded_model_space": " --dist-ckpt-save-pre-mcore-014",
    }.get(form, "")
    ranks = launch(tp * pp * ep * dp, case, one_rank, flags, form)
    weights, state = (assemble(piece for rank in ranks for piece in rank[i]) for i in (0, 1))
    assert len(state) == len(KEYS) * len(weights)
    assert all(torch.equal(state[f"optimizer.{name}.fp32_param"].to(w.dtype), w) for name, w in weights.items())
    return (weights, state) if form == "torch" else (stacked(weights), stacked(state))


def make(name, about, form, flags, more=(), release="0.16.1", **size):
    if __version__ != release or name not in (sys.argv[1:] or [name]):
        return
    case = fresh(name)
    weights, state = run(case, form, flags, **size)
    expect(case, "model.json", weights)
    expect(case, "optimizer.json", state)
    layout = " ".join(f"{axis}={size.get(axis, 1)}" for axis in ("tp", "pp", "ep"))
    ranks = size.get("tp", 1) * size.get("pp", 1) * size.get("ep", 1) * size.get("dp", 1)
    origin = (
        f"Megatron-LM core_v{release} model, distributed optimizer (torch's AdamW, {STEPS} steps on seeded "
        f"gradients) and save_checkpoint on {ranks} CPU ranks (gloo, CUDA calls stubbed), {layout}, form {form}. "
        "Expected: each live rank's weights, masters and moments put in place."
    )
    describe(case, about, origin, [gives("model.json"), gives("optimizer.json", *STATE), *more])
    print(name, flush=True)


def resharded(tp, pp):
    return gives(
        "optimizer.json", *STATE, src="out/r", first=[["reshard", "input", "out/r", "--tp", str(tp), "--pp", str(pp)]]
    )


def main():
    make(
        "optimizer-tp2-dp2",
        "distrib_optim.pt with one bucket: parameters in reverse order, each starting at a multiple of 64.",
        "torch",
        LLAMA + "--bf16",
        tp=2,
        dp=2,
        ffn=6,
        more=[
            resharded(1, 2),
            refuses(
                ["mp_rank_01", "distrib_optim.pt"],
                *STATE,
                prepare={"remove": [f"{FOLDER}/mp_rank_01/distrib_optim.pt"]},
            ),
        ],
    )
    make(
        "optimizer-packed-experts-ep2",
        "Experts packed in weight1 and weight2; distrib_optim.pt is a list of two optimizers.",
        "torch",
        MOE + "--bf16 --moe-grouped-gemm --moe-use-legacy-grouped-gemm",
        ep=2,
        layers=1,
        ffn=6,
    )
    make(
        "optimizer-dp-reshardable",
        "Today's default: nameless buckets for each model-parallel rank, beside named weights.",
        "dp_reshardable",
        LLAMA + "--bf16",
        tp=2,
        dp=2,
        layers=1,
        hidden=16,
        ffn=8,
    )
    make(
        "optimizer-fully-reshardable",
        "State under the weights' keys, with the masters called `param`.",
        "fully_reshardable",
        LLAMA + "--bf16",
        dp=2,
        layers=1,
    )
    make(
        "optimizer-gather-scatter",
        "What distrib_optim.pt would hold, inside one bytes item for each stage.",
        "dp_zero_gather_scatter",
        LLAMA + "--bf16",
        pp=2,
        dp=2,
    )
    make(
        "optimizer-model-space",
        "The default up to 0.14: each rank's part of a parameter is a flattened range.",
        "fully_sharded_model_space",
        LLAMA + "--bf16",
        release="0.15.3",
        dp=2,
        layers=1,
    )


if __name__ == "__main__":
    main()
