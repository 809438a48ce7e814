"""Run Megatron-LM's own model, optimizer and save_checkpoint on CPU (see make_megatron.py)."""

# ruff: noqa: E402

import contextlib
import functools
import io
import logging
import os
import re
import sys
import warnings
from unittest.mock import MagicMock

warnings.simplefilter("ignore")
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
sys.modules["megatron.core.transformer.custom_layers.batch_invariant_kernels"] = MagicMock()  # needs triton

import torch
import torch.distributed as dist
import transformers
from gpt_builders import gpt_builder
from make_common import assemble, gap, launch, seeded
from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.utils import unwrap_model
from megatron.training import arguments, checkpointing, get_args, initialize, training
from model_provider import model_provider

TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)


def stand_in_for_cuda():
    cuda = torch.cuda
    cuda.current_device, cuda.device_count = lambda: "cpu", lambda: 1
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *a, **k: torch.zeros(16, dtype=torch.uint8)
    cuda.set_device = cuda.synchronize = cuda.manual_seed = cuda.set_rng_state = lambda *a, **k: None
    cuda.Stream = cuda.current_stream = cuda.stream = cuda.Event = MagicMock()
    cuda.is_current_stream_capturing = lambda: False
    sys.modules["megatron.core.tensor_parallel.random"]._set_cuda_rng_state = lambda *a, **k: None
    sys.modules["megatron.core.transformer.moe.moe_utils"].te_general_gemm = None
    arguments.get_device_arch_version = lambda: 9
    initialize._compile_dependencies = lambda: None
    OnCpu().__enter__()


def placement(chunk, name, param):
    """The parameter's name and shape in the whole model, and the flat positions held here."""
    if layer := re.match(r"(.*layers\.)\d+", name):
        whole_name = f"{layer[1]}{chunk.get_submodule(layer[0]).layer_number - 1}{name[layer.end() :]}"
    else:
        whole_name = name
    if expert := re.match(r"(.*mlp)\.experts\.local_experts\.(\d+)", name):
        number = chunk.get_submodule(expert[1]).local_expert_indices[int(expert[2])]
        whole_name = re.sub(r"local_experts\.\d+", f"local_experts.{number}", whole_name)
    if getattr(param, "shared", False):  # the last stage's copy of a tied embedding
        legacy = get_args().use_legacy_models
        whole_name = "language_model." * legacy + "embedding.word_embeddings.weight"
    shape, size = list(param.shape), mpu.get_tensor_model_parallel_world_size()
    if not getattr(param, "tensor_model_parallel", False):
        return whole_name, shape, torch.arange(param.numel()).view(shape)
    dim = param.partition_dim
    parts = 2 if get_args().swiglu and re.search("linear_fc1|h_to_4h", name) else 1
    shape[dim] *= size
    blocks = torch.arange(param.numel() * size).view(shape).chunk(parts * size, dim)
    return whole_name, shape, torch.cat(blocks[mpu.get_tensor_model_parallel_rank() :: size], dim)


def forward(chunks):
    hidden, group = [None], mpu.get_pipeline_model_parallel_group()
    length = TOKENS.shape[1]
    mask = torch.ones(1, 1, length, length).triu(1).bool()
    for chunk in chunks:
        chunk.eval().parallel_output = False
        if hasattr(chunk, "output_layer"):
            chunk.output_layer.gather_output = True
        for source in dist.get_process_group_ranks(group):
            if source == dist.get_rank():
                chunk.set_input_tensor(hidden[0])
                with torch.no_grad():
                    hidden = [chunk(TOKENS, torch.arange(length)[None], mask)]
            dist.broadcast_object_list(hidden, source, group)
    return hidden[0]


def one_rank(flags, saves, release, load):
    stand_in_for_cuda()
    sys.argv = ["pretrain_gpt.py", *flags.split()]
    with contextlib.redirect_stdout(io.StringIO()):
        logging.disable(logging.WARNING)
        initialize.initialize_megatron(allow_no_cuda=True)
        if get_args().use_legacy_models:
            get_args().apply_layernorm_1p = False  # read by the legacy model, no longer defined
        provider = functools.partial(model_provider, gpt_builder)
        model, optimizer, schedule = training.setup_model_and_optimizer(provider, ModelType.encoder_or_decoder)
        chunks = unwrap_model(model)
        held = [(p, *placement(c, n, p)) for c in chunks for n, p in c.named_parameters()]
        if not load:
            for param, name, shape, where in held:
                centre = 1.0 if re.search(r"norm\.weight", name) else 0.0
                param.data.copy_(centre + seeded(name, shape).view(-1)[where])
            optimizer.reload_model_params()
        result = {}
        for iteration in saves:
            if not get_args().no_save_optim:
                for param, name, shape, where in held:
                    param.main_grad.copy_(seeded(f"{name}{iteration}", shape).view(-1)[where])
                schedule.step(1)
                optimizer.step()
            checkpointing.save_checkpoint(iteration, model, optimizer, schedule, 0, release=release)
            result[iteration] = [(n, s, w, p.data.clone()) for p, n, s, w in held]
        result["local"] = {n: p.data.clone() for n, p in chunks[0].named_parameters()}
        result["rank"] = (mpu.get_tensor_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank())
        result["moments"] = []
        if not get_args().no_save_optim and not get_args().use_distributed_optimizer:
            inner = getattr(optimizer, "chained_optimizers", [optimizer])
            states = {id(k): v for o in inner for k, v in o.optimizer.state.items()}
            for param, name, shape, where in held:
                state = states[id(getattr(param, "main_param", param))]
                for key in ("exp_avg", "exp_avg_sq"):
                    result["moments"].append((f"optimizer.{name}.{key}", shape, where, state[key]))
        result["logits"] = forward(chunks)
    return result


class Run:
    """One Megatron job. `whole[iteration]` is the live model with every rank's piece in place."""

    def __init__(
        self,
        case,
        flags,
        *,
        tp=1,
        pp=1,
        ep=1,
        dp=1,
        layers=2,
        hidden=16,
        heads=4,
        groups=2,
        head_dim=4,
        ffn=24,
        vocab=61,
        pad_to=8,
        saves=(20,),
        release=False,
        optim=False,
        save="input",
        load=None,
    ):
        self.size = dict(layers=layers, hidden=hidden, heads=heads, groups=groups, head_dim=head_dim, ffn=ffn)
        self.origin = (
            f"Megatron-LM core_v0.16.1 model and save_checkpoint on CPU (gloo, CUDA calls stubbed), "
            f"tp={tp} pp={pp} ep={ep} dp={dp}. Expected: the live ranks' tensors put in place"
        )
        flags += f"""
            --tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}
            --expert-model-parallel-size {ep} --num-layers {layers} --hidden-size {hidden}
            --num-attention-heads {heads} --kv-channels {head_dim} --ffn-hidden-size {ffn}
            --tokenizer-type NullTokenizer --vocab-size {vocab - 1} --make-vocab-size-divisible-by {pad_to}
            --seq-length 8 --max-position-embeddings 8 --micro-batch-size 1 --global-batch-size 8
            --train-iters 100 --lr 0.01 --clip-grad 0 --save {save} --save-interval 10 --ckpt-format torch
            --transformer-impl local --use-cpu-initialization --distributed-backend gloo
            --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-gelu-fusion
            --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm
            --no-one-logger --attention-dropout 0 --hidden-dropout 0"""
        flags += f" --group-query-attention --num-query-groups {groups}" * (groups != heads)
        flags += " --no-save-optim --no-save-rng" * (not optim)
        flags += f" --load {load} --exit-on-missing-checkpoint --no-load-optim --no-load-rng" * bool(load)
        ranks = launch(tp * pp * ep * dp, case, one_rank, flags, saves, release, load)
        self.whole = {i: assemble(p for r in ranks for p in r[i]) for i in saves}
        self.model = self.whole[saves[-1]]
        self.moments = assemble(p for r in ranks for p in r["moments"])
        self.local = {r["rank"]: r["local"] for r in ranks}
        self.logits = ranks[0]["logits"]

    def same_as(self, other):
        """Check this job against one that holds the same weights in another layout."""
        assert self.model.keys() == other.model.keys()
        assert all(torch.equal(t, other.model[name]) for name, t in self.model.items())
        assert gap(self.logits, other.logits) < 1e-5
        self.origin += "; a second job in another layout held equal tensors and gave the same logits."

    def as_hf(self, family, **config):
        """The tensors under Hugging Face's names, after checking that its model gives the same logits."""
        s, out = self.size, {}
        ratio = s["heads"] // s["groups"]
        moe = "block_sparse_moe" if family == "Mixtral" else "mlp"
        gate, up, down = ("w1", "w3", "w2") if family == "Mixtral" else ("gate_proj", "up_proj", "down_proj")
        for name, t in self.model.items():
            for old, new in HF_NAMES:
                name = name.replace(old, new)
            name = name.replace("mlp.router", f"{moe}.gate").replace("mlp.experts.local_", f"{moe}.")
            routed = ".experts." in name
            if "linear_qkv" in name:
                grouped = t.unflatten(0, (s["groups"], ratio + 2, s["head_dim"]))
                for letter, part in zip("qkv", grouped.split([ratio, 1, 1], 1), strict=False):
                    out[name.replace("linear_qkv", f"{letter}_proj")] = part.flatten(0, 2)
            elif "linear_fc1" in name:
                for new, part in zip((gate, up) if routed else ("gate_proj", "up_proj"), t.chunk(2), strict=False):
                    out[name.replace("linear_fc1", new)] = part
            else:
                out[name.replace("linear_fc2", down if routed else "down_proj")] = t
        config = getattr(transformers, f"{family}Config")(
            vocab_size=len(out["model.embed_tokens.weight"]),
            hidden_size=s["hidden"],
            head_dim=s["head_dim"],
            intermediate_size=s["ffn"],
            num_hidden_layers=s["layers"],
            num_attention_heads=s["heads"],
            num_key_value_heads=s["groups"],
            rms_norm_eps=1e-5,
            rope_theta=10000.0,
            tie_word_embeddings="lm_head.weight" not in out,
            **config,
        )
        model, report = getattr(transformers, f"{family}ForCausalLM").from_pretrained(
            None,
            config=config,
            state_dict={k: v.float().clone() for k, v in out.items()},
            output_loading_info=True,
            dtype=torch.float32,
            experts_implementation="eager",
        )
        assert not any(report.values()), report
        with torch.no_grad():
            error = gap(self.logits, model.eval()(TOKENS).logits)
        print(f"{family}: logits differ by {error:.1e}", flush=True)
        assert error < (1e-5 if t.dtype == torch.float32 else 5e-2)
        self.hf_model = model
        self.origin += f"; transformers' {family} gave the same logits from the renamed ones."
        return out


HF_NAMES = [
    ("language_model.", ""),
    ("encoder.", "decoder."),
    ("query_key_value", "linear_qkv"),
    ("dense_h_to_4h", "linear_fc1"),
    ("dense_4h_to_h", "linear_fc2"),
    (".dense.", ".linear_proj."),
    ("final_norm", "final_layernorm"),
    ("input_norm", "input_layernorm"),
    ("post_attention_norm", "pre_mlp_layernorm"),
    ("embedding.word_embeddings", "model.embed_tokens"),
    ("decoder.final_layernorm", "model.norm"),
    ("output_layer", "lm_head"),
    ("decoder.", "model."),
    ("self_attention", "self_attn"),
    ("linear_proj", "o_proj"),
    ("pre_mlp_layernorm", "post_attention_layernorm"),
    ("q_layernorm", "q_norm"),
    ("k_layernorm", "k_norm"),
]
