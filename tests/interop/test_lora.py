"""A merged model gives the logits of the unmerged one that peft trained.

peft's own merge is no judge, since it is wrong for tied weights.
"""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, get_peft_model

TOKENS = torch.tensor([[1, 5, 2, 7, 11, 3]])
SMALL = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TIED = {"tie_word_embeddings": True}
ROUTED = {"num_experts_per_tok": 2, "head_dim": 4}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied": ("Qwen2ForCausalLM", DECODER | TIED),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 12, "n_embd": 8, "n_layer": 2, "n_head": 2}),
    "neox": ("GPTNeoXForCausalLM", SMALL | TIED),
    "mixtral": ("MixtralForCausalLM", DECODER | ROUTED | {"num_local_experts": 3}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | ROUTED | {"num_experts": 3, "moe_intermediate_size": 4}),
    "gpt_oss": ("GptOssForCausalLM", DECODER | ROUTED | {"num_local_experts": 3, "intermediate_size": 8}),
    "llava": ("LlavaForConditionalGeneration", {"text_config": DECODER | TIED, "vision_config": VISION} | TIED),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 12, "d_model": 8, "d_ff": 8, "num_layers": 1, "d_kv": 4}),
}
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
# A model, its number of tokens in training, and the settings of its adapter.
CASES = {
    "rslora-patterns": ("llama", 12, {"use_rslora": True, "rank_pattern": {r"1\..*(?<!k)_proj": 2}}),
    "dora": ("llama", 12, {"use_dora": True, "target_modules": ["up_proj", *ENDS]}),
    "biases": ("tied", 12, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "conv1d-dora": ("gpt2", 12, {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wte", "lm_head"]}),
    "tied-embedding": ("tied", 12, {"target_modules": ["embed_tokens"]}),
    "tied-head": ("neox", 12, {"target_modules": ["dense", "lm_head"]}),
    "tied-saved-embedding": ("tied", 12, {"modules_to_save": ["embed_tokens", "norm"]}),
    "tied-saved-both": ("tied", 12, {"modules_to_save": ENDS}),
    "ensured-saved": ("tied", 12, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "ensured-lora": ("tied", 12, {"target_modules": ENDS, "ensure_weight_tying": True}),
    "grown-frozen": ("tied", 15, {}),
    "grown-adapted": ("tied", 15, {"target_modules": ["q_proj", "embed_tokens"]}),
    "grown-tokens": ("tied", 15, {"trainable_token_indices": [14, 5, 12]}),
    "shrunk": ("llama", 10, {}),
    "tokens-by-module": ("tied", 12, {"trainable_token_indices": {"embed_tokens": [7, 5]}}),
    "tokens-apart": ("tied", 12, {"trainable_token_indices": {"embed_tokens": [7, 5], "lm_head": [3]}}),
    "experts-all-linear": ("mixtral", 12, {}),
    "experts-square": ("qwen3_moe", 12, {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "experts-one": ("qwen3_moe", 12, {"target_modules": [], "target_parameters": [STACKS[1], "gate.weight"]}),
    "experts-gpt-oss": ("gpt_oss", 12, {"target_modules": [], "target_parameters": STACKS}),
    "towers": ("llava", 12, {"target_modules": ["q_proj", "patch_embedding", "embed_tokens"]}),
    "encoder-decoder": ("t5", 15, {"target_modules": ["q", "v"]}),
}


def disturb(weights):
    with torch.no_grad():
        for weight in weights:
            weight.add_(torch.randn(weight.shape) * 0.2)


def train(folder, model_name, tokens, settings, dtype=torch.float32):
    """Write `base`, `adapter` and the training save `run`, and return the unmerged model."""
    torch.manual_seed(0)
    class_name, sizes = MODELS[model_name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**copy.deepcopy(sizes)))
    disturb(model.parameters())
    model.to(dtype).save_pretrained(folder / "base")

    model = kind.from_pretrained(folder / "base")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | copy.deepcopy(settings))
    model = get_peft_model(model, config).eval()
    disturb(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(folder / "adapter")

    dcp.save(model.state_dict(), checkpoint_id=folder / "run", no_dist=True)
    model.get_base_model().config.save_pretrained(folder / "run")
    config.save_pretrained(folder / "run")
    return model


def logits(model):
    tokens = TOKENS % model.get_input_embeddings().weight.shape[0]
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **more).logits


def assert_is_trained_model(folder, trained):
    merged, report = type(trained.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(logits(merged), logits(trained), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_is_the_trained_one(cli, tmp_path, case):
    trained = train(tmp_path, *CASES[case])
    for source, flags in (("adapter", []), ("run", []), ("run", ["--base", tmp_path / "base"])):
        target = tmp_path / f"{source}-{len(flags)}"
        cli("convert", tmp_path / source, target, "--merge-lora", *flags)
        assert_is_trained_model(target, trained)


def test_tied_pairs_that_a_cast_took_apart_are_two_matrices(cli, tmp_path):
    """Over a bf16 base peft casts each LoRA matrix to fp32, which undoes `ensure_weight_tying`."""
    trained = train(tmp_path, *CASES["ensured-lora"], dtype=torch.bfloat16).float()
    cli("convert", tmp_path / "adapter", tmp_path / "merged", "--merge-lora", "--dtype", "fp32")
    assert_is_trained_model(tmp_path / "merged", trained)
