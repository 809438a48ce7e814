"""reslice's checks of a Hugging Face folder pass transformers' own models, and its edits of a config load."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.tensor([[1, 5, 2, 7]])
SMALL = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {key: SMALL[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
VISION |= {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4}
HALVES = {"vocab_size": 12, "d_model": 8, "encoder_layers": 2, "decoder_layers": 1}
HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "LlamaModel": DECODER,
    "LlamaForSequenceClassification": DECODER,
    "GemmaForCausalLM": DECODER | {"head_dim": 4},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 2},
    "GPTNeoXForCausalLM": SMALL,
    "GPT2LMHeadModel": {"vocab_size": 12, "n_embd": 8, "n_layer": 2, "n_head": 2},
    "MambaForCausalLM": {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 2},
    "BertForMaskedLM": SMALL,
    "RobertaForMaskedLM": SMALL,
    "AlbertModel": SMALL | {"embedding_size": 4},
    "BartForConditionalGeneration": HALVES,
    "T5ForConditionalGeneration": {"vocab_size": 12, "d_model": 8, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 1},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
}


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**json.loads(json.dumps(MODELS[name])))).eval()


def load_strictly(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def assert_same_weights(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_converts_beside_the_published_model(cli, tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path / "base")
    save_file({key: value.clone() for key, value in model.state_dict().items()}, tmp_path / "run.safetensors")
    said = cli("convert", tmp_path / "run.safetensors", tmp_path / "out", "--assets", tmp_path / "base").stderr
    assert "warning" not in said
    assert_same_weights(load_strictly(model, tmp_path / "out"), model)


@pytest.mark.parametrize("name", MODELS)
def test_a_grown_vocabulary_loads_and_so_does_a_cropped_one(cli, tmp_path, name):
    model = build(name)
    model.config.save_pretrained(tmp_path / "config")
    model.resize_token_embeddings(15, mean_resizing=False)
    model.save_pretrained(tmp_path / "run")
    cli("convert", tmp_path / "run", tmp_path / "grown", "--assets", tmp_path / "config")
    assert_same_weights(load_strictly(model, tmp_path / "grown"), model)

    cli("convert", tmp_path / "grown", tmp_path / "cropped", "--vocab-size", "10")
    cli("convert", tmp_path / "grown", tmp_path / "fitted", "--like", tmp_path / "cropped")
    model.resize_token_embeddings(10)
    assert_same_weights(load_strictly(model, tmp_path / "cropped"), model)
    assert_same_weights(load_strictly(model, tmp_path / "fitted"), model)


def test_a_models_own_code_loads_from_the_export(cli, tmp_path):
    model = build("LlamaForCausalLM")
    model.config.auto_map = {"AutoModelForCausalLM": "net.Net"}
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in/net.py").write_text("from .base import Base\n\nclass Net(Base):\n    pass\n")
    (tmp_path / "in/base.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    (tmp_path / "in/train.py").write_text("TOKEN = 'secret'\n")
    cli("convert", tmp_path / "in", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.py")) == ["base.py", "net.py"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(loaded).__name__ == "Net"
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
