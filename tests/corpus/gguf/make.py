"""Writes the `gguf` family: `python make.py LLAMA_CPP_BIN`, with transformers and the `gguf` package."""

import subprocess
import sys
from pathlib import Path

import gguf
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from make_case import Case, tiny  # noqa: E402

LLAMA_CPP = Path(sys.argv[1]).resolve()
HEADS = {"q_proj": 4, "k_proj": 2}


def small_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=264, special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(["the cat sat on the mat"], trainer)
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def write_q8_0(path, model):
    """The model as the `gguf` package writes it. Returns the values that the file stands for."""
    config, values = model.config, {}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        values[name] = torch.tensor(gguf.dequantize(stored, kind))
        if heads := HEADS.get(name.split(".")[-2]):
            stored = stored.reshape(heads, 2, -1, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def llama_cpp(program, *arguments):
    subprocess.run([LLAMA_CPP / program, *arguments], check=True, capture_output=True)


ABOUT = "A Llama with its tokenizer; the same in Q8_0, whole and split; and in Q4_0."
ORIGIN = "transformers 5.27.1, the gguf package 0.19.0, and llama-gguf-split and llama-quantize of llama.cpp 9222."
with Case("llama", ABOUT, ORIGIN) as case:
    sizes = {"vocab_size": 266, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = tiny("llama", tie_word_embeddings=True, **sizes).bfloat16()
    model.save_pretrained("input")
    small_tokenizer().save_pretrained("input")
    case.expect(write_q8_0("q8_0.gguf", model), "q8_0.json")
    llama_cpp("llama-gguf-split", "--split-max-tensors", "6", "q8_0.gguf", "split")
    llama_cpp("llama-quantize", "--allow-requantize", "--pure", "q8_0.gguf", "q4_0.gguf", "q4_0")

    dequantized = {"out/hf/model.safetensors": "q8_0.json"}
    first, second = (f"split-0000{number}-of-00002.gguf" for number in (1, 2))
    for source in ("q8_0.gguf", first, second):
        case.check("convert", source, "out/hf", tensors=dequantized)
    ours = ["convert", "input", "out/m.gguf", "--dtype", "q8_0"]
    case.check("convert", "out/m.gguf", "out/hf", tensors=dequantized, first=[ours])
    case.check("inspect", "q4_0.gguf", stdout_has=["blk.0.attn_k.weight", "q4_0", "[16, 32]"])
    case.refuses("q4_0.gguf", naming=["q4_0"])
    case.refuses(first, naming=[second], prepare={"remove": [second]})
    case.refuses(first, naming=[second], prepare={"copy": {second: first}})
    case.refuses("alone.gguf", naming=["one of 2 files"], prepare={"copy": {"alone.gguf": first}})
    case.check("verify", "q8_0.gguf", fails_naming=["q8_0.gguf"], prepare={"truncate": {"q8_0.gguf": 9000}})
