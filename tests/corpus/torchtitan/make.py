"""Writes the cases of the torchtitan that is installed, from its own debug models made smaller.

    PYTHONPATH=tests/corpus:tests/corpus/trainers python tests/corpus/torchtitan/make.py

Run it under 0.4.0, 0.3.0 and 0.2.2. Of their dependencies it needs spmd_types, attn-gym, torch_remat,
torch_checkpointing, torchdata and tyro.
"""

import dataclasses
import importlib
import importlib.metadata
import json
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.pipelining
from make_case import Case, randomized
from make_stand_ins import stand_in

RELEASE = importlib.metadata.version("torchtitan")
WIDTH = 16
TOKENS = 11
SHARED = dict(vocab_size=TOKENS, hidden_size=WIDTH, num_attention_heads=4, num_hidden_layers=1, intermediate_size=6)
GROUPED = dict(num_key_value_heads=2, head_dim=4)
LATENT = dict(q_lora_rank=5, kv_lora_rank=7, qk_nope_head_dim=2, qk_rope_head_dim=4, v_head_dim=3)
# torchtitan's package, its debug model, and transformers' config.
MODELS = {
    "llama": ("llama3", "debugmodel", SHARED | GROUPED),
    "qwen3": ("qwen3", "debugmodel", SHARED | GROUPED | dict(tie_word_embeddings=True)),
    "qwen3_moe": ("qwen3", "debugmodel_moe", SHARED | GROUPED | dict(num_experts=11, moe_intermediate_size=2)),
    "deepseek_v3": (
        "deepseek_v3",
        "debugmodel",
        SHARED
        | LATENT
        | dict(num_hidden_layers=2, first_k_dense_replace=1, n_routed_experts=11, n_shared_experts=2)
        | dict(moe_intermediate_size=2, num_nextn_predict_layers=1),
    ),
}
# The same sizes, under every name that torchtitan has for them.
SIZES = LATENT | dict(dim=WIDTH, vocab_size=TOKENS, n_heads=4, n_kv_heads=2, head_dim=4, num_experts=11)
SIZES |= dict(hidden_dim=6, dense_hidden_dim=6, inter_dim=6, moe_hidden_dim=2, moe_inter_dim=2)


def from_config(package, flavor, layers):
    """0.3 and 0.4 have a function for each flavor, which calls others for the layers."""
    module = importlib.import_module(f"torchtitan.models.{package}" + (".flavors" if RELEASE >= "0.4" else ""))

    def smaller(build):
        def build_smaller(*args, **given):
            sizes = SIZES | dict(n_layers=layers)
            given |= {key: sizes[key] for key in given if key in sizes}
            if "rope" in given:
                given["rope"].dim = 4
            if package == "llama3":
                given["n_kv_heads"] = 2
            return build(*args, **given)

        return build_smaller

    options = dict(num_mtp_layers=1) if package == "deepseek_v3" else {}
    if RELEASE >= "0.4":
        options |= dict(seq_len=16, parallelism=module.ParallelismConfig())
    elif package == "deepseek_v3":
        options |= dict(moe_comm_backend="standard")
    builders = {name: smaller(it) for name, it in vars(module).items() if name.endswith("_layers") and callable(it)}
    with mock.patch.multiple(module, **builders):
        config = getattr(module, f"_{flavor}")("flex", **options)
    config.dim = config.norm.normalized_shape = WIDTH
    config.tok_embeddings.embedding_dim = config.lm_head.in_features = WIDTH
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = TOKENS
    return config.build(), config


def from_args(package, flavor, layers):
    """0.2 has a table of arguments for each flavor."""
    module = importlib.import_module(f"torchtitan.models.{package}")
    args = getattr(module, f"{package.replace('_', '')}_args")[flavor]
    args = dataclasses.replace(args, n_layers=layers, **{key: SIZES[key] for key in vars(args) if key in SIZES})
    if package == "llama3":
        # Its feed-forward block has no size of its own.
        args = dataclasses.replace(args, multiple_of=6, ffn_dim_multiplier=0.1)
    else:
        args.moe_args.num_experts = SIZES["num_experts"]
        # The trainer sets this from the job's config.
        args.moe_impl = "standard"
    model = module.get_train_spec().model_cls(args)
    if getattr(args, "enable_weight_tying", False):
        model.output.weight = model.tok_embeddings.weight
    return model, args


def adapter_class(package):
    folder = "" if RELEASE >= "0.3" else ".model"
    module = importlib.import_module(f"torchtitan.models.{package}{folder}.state_dict_adapter")
    return next(it for it in vars(module).values() if isinstance(it, type) and it.__module__ == module.__name__)


def build(model_type):
    """The model, and torchtitan's adapter for it."""
    package, flavor, config = MODELS[model_type]
    builder = from_config if RELEASE >= "0.3" else from_args
    model, their_config = builder(package, flavor, config["num_hidden_layers"])
    return randomized(model), adapter_class(package)(their_config, None)


def published_form(adapter, state):
    tensors = adapter.to_hf(dict(state))
    # The adapter of 0.3 leaves out two copies that DeepSeek's checkpoints have.
    if "model.layers.2.eh_proj.weight" in tensors:
        tensors.setdefault("model.layers.2.embed_tokens.weight", tensors["model.embed_tokens.weight"])
        tensors.setdefault("model.layers.2.shared_head.head.weight", tensors["lm_head.weight"])
    return tensors


def write_case(model_type):
    about = f"torchtitan's {model_type} gets its published names, and comes back."
    origin = f"The model of torchtitan {RELEASE}, saved by dcp.save. Published values are those of its own adapter."
    with Case(f"{model_type.replace('_', '-')}-{RELEASE}", about, origin) as case:
        model, adapter = build(model_type)
        state = model.state_dict()
        dcp.save(state, checkpoint_id="input", no_dist=True)
        Path("assets").mkdir()
        Path("assets/config.json").write_text(json.dumps({"model_type": model_type} | MODELS[model_type][2]) + "\n")
        published = {"out/hf/*.safetensors": case.expect(published_form(adapter, state), "published.json")}
        export = ["convert", "input", "out/hf", "--assets", "assets"]
        if model_type == "qwen3_moe" and RELEASE < "0.4":
            case.check(*export, tensors=published, warns_naming=["expert_bias"])
            return
        case.check(*export, tensors=published)
        if model_type == "llama":
            case.check(*export, "--rules", "meta-to-hf", tensors=published)
            case.check("convert", "input", "out/hf", "--rules", "torchtitan-to-hf", fails_naming=["config.json"])
        way_back = ["--rules", "hf-to-torchtitan"] if RELEASE >= "0.4" else ["--like", "input"]
        back = ["convert", "out/hf", "out/back", "--to", "dcp", *way_back]
        case.converts("out/back", to=case.expect(state, "saved.json"), first=[export, back])


def stand_in_for_gpu_code():
    stand_in("triton datasets torch.utils.tensorboard")
    # 0.4.0 imports these from a later torch than 2.13, for pipelines only.
    for name in ["analyze_pipeline_activation_liveness", "PipelineStageInfo"]:
        vars(torch.distributed.pipelining).setdefault(name, object)


if __name__ == "__main__":
    stand_in_for_gpu_code()
    for model_type in MODELS:
        write_case(model_type)
