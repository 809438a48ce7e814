"""Write the meta-* cases. Needs torch (CPU), transformers, fairscale and llama-models:

    OMP_NUM_THREADS=1 python make_meta.py

Meta publishes its model but no code that saves it, so each rank's state dict goes through torch.save here.
"""

import json
import re

import torch
import torch.distributed as dist
import transformers
from fairscale.nn.model_parallel import initialize, layers
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.model import Transformer
from make_common import assemble, describe, edit, expect, fresh, gap, gives, launch, refuses, seeded

TOKENS = torch.tensor([[3, 17, 5, 9, 11, 2]])
TO_HF = ("--rules", "meta-to-hf")
CUT = {
    layers.ColumnParallelLinear: 0,
    layers.VocabParallelEmbedding: 0,
    layers.RowParallelLinear: 1,
    layers.ParallelEmbedding: 1,
}
HF_NAMES = [
    ("tok_embeddings", "embed_tokens"),
    ("attention_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    (r"attention\.w(.)", r"self_attn.\1_proj"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("^", "model."),
    ("model.output", "lm_head"),
]


def one_rank(params, generation, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    initialize.initialize_model_parallel(size)
    model = Transformer(ModelArgs(**params, max_batch_size=1, max_seq_len=8))
    if generation == 2:
        model.tok_embeddings = layers.ParallelEmbedding(params["vocab_size"], params["dim"])
    pieces = []
    for name, param in model.named_parameters():
        dim, shape = CUT.get(type(model.get_submodule(name.removesuffix(".weight")))), list(param.shape)
        if dim is not None:
            shape[dim] *= size
        where = torch.arange(torch.Size(shape).numel()).view(shape)
        where = where if dim is None else where.chunk(size, dim)[rank]
        param.data.copy_((seeded(name, shape) + (dim is None)).to(dtype).view(-1)[where])
        pieces.append((name, shape, where, param.data.to(dtype)))
    state = {name: t.to(dtype) for name, t in model.state_dict().items()}
    if generation == 2:
        half = params["dim"] // params["n_heads"] // 2
        state["rope.freqs"] = (10000.0 ** -(torch.arange(half) / half)).to(dtype)
        pieces.append(("rope.freqs", [half], torch.arange(half), state["rope.freqs"]))
    torch.save(state, f"input/consolidated.{rank:02}.pth")
    return pieces, model(TOKENS, 0).clone()


def start(name, size, generation, dtype=torch.bfloat16, **params):
    case = fresh(name)
    (case / "input").mkdir()
    params = dict(n_layers=2, multiple_of=8, norm_eps=1e-5, rope_theta=10000.0) | params
    ranks = launch(size, case, one_rank, params, generation, dtype)
    (case / "input/params.json").write_text(json.dumps(params | ({"vocab_size": -1} if generation == 2 else {})))
    whole, hf = assemble(p for pieces, _ in ranks for p in pieces), {}
    head = params["dim"] // params["n_heads"]
    for key, t in whole.items():
        if re.search(r"\.w[qk]\.", key):  # within a head: the even rows, then the odd rows
            t = t.unflatten(0, (-1, head))
            t = torch.cat([t[:, 0::2], t[:, 1::2]], 1).flatten(0, 1)
        for old, new in HF_NAMES:
            key = re.sub(old, new, key)
        if "rope" not in key:
            hf[key] = t
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=params["vocab_size"],
            hidden_size=params["dim"],
            num_hidden_layers=params["n_layers"],
            intermediate_size=len(whole["layers.0.feed_forward.w1.weight"]),
            num_attention_heads=params["n_heads"],
            num_key_value_heads=params.get("n_kv_heads"),
            rms_norm_eps=1e-5,
            rope_theta=params["rope_theta"],
        )
    )
    model.load_state_dict(hf)
    error = gap(ranks[0][1], model(TOKENS).logits.detach())
    print(f"{name}: logits differ by {error:.1e}", flush=True)
    assert error < 1e-5
    expect(case, "model.json", whole)
    expect(case, "hf.json", hf)
    origin = (
        f"llama-models 0.3.0 Transformer on {size} fairscale ranks (gloo); a script saved each state dict"
        + ", with fairscale's ParallelEmbedding and rope.freqs put in as Llama 2 has them" * (generation == 2)
        + ". Expected: the live tensors put in place; transformers' Llama gave the same logits."
    )
    return case, origin


def main():
    case, origin = start("meta-llama3-mp2", 2, 3, dim=24, n_heads=4, n_kv_heads=2, vocab_size=34)
    describe(
        case,
        "The embedding is cut by token; q and k rows are reordered for Hugging Face.",
        origin,
        [
            gives("model.json"),
            gives("hf.json", *TO_HF),
            refuses(["consolidated.01.pth"], prepare={"remove": ["input/consolidated.01.pth"]}),
            refuses(["consolidated.00.pth"], prepare={"truncate": {"input/consolidated.00.pth": 5000}}),
        ],
    )

    case, origin = start("meta-llama2-mp4", 4, 2, dim=24, n_heads=4, vocab_size=36)
    (case / "rules.toml").write_text(ROTARY_RULES)
    expected = json.loads((case / "hf.json").read_text())
    (case / "q.json").write_text(json.dumps({k: v for k, v in expected.items() if "q_proj" in k}, indent=1) + "\n")
    describe(
        case,
        "The embedding is cut by column, vocab_size is -1, n_kv_heads is absent.",
        origin,
        [
            gives("model.json"),
            gives("hf.json", *TO_HF),
            gives("q.json", "--rules", "rules.toml"),
            gives("model.json", src="out/r", first=[["reshard", "input", "out/r", "--tp", "2"]]),
        ],
    )

    case, origin = start("meta-norms-drifted", 2, 3, dim=16, n_heads=2, vocab_size=18, n_layers=1)
    name = "layers.0.attention_norm.weight"
    edit(case / "input/consolidated.01.pth", lambda state: state[name][5].mul_(1.01))
    (case / "hf.json").unlink()
    (case / "first-copy.toml").write_text('[[split]]\nname = "*norm.weight"\nranks = [0]\n')
    describe(
        case,
        "Norms differ slightly between ranks, as reported for Llama 3 70B.",
        origin + " A script then changed one value in rank 1.",
        [refuses([name]), gives("model.json", "--rules", "first-copy.toml")],
    )


ROTARY_RULES = """\
[[unfuse]]
from = "{p}.attention.wq.weight"
to = ["{p}.even", "{p}.odd"]
dim = 0
sizes = [12, 12]
groups = 12

[[fuse]]
from = ["{p}.even", "{p}.odd"]
to = "model.{p}.self_attn.q_proj.weight"
dim = 0
groups = 4
""" + "".join(
    f'\n[[drop]]\nname = "{name}"\n'
    for name in [
        "*norm.weight",
        "*.wk.weight",
        "*.wv.weight",
        "*.wo.weight",
        "*.feed_forward.*",
        "tok_embeddings.weight",
        "output.weight",
        "rope.freqs",
    ]
)

if __name__ == "__main__":
    main()
