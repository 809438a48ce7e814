"""Write the megatron cases, except meta-* (see make_meta.py).

Needs torch (CPU), transformers, six and the source of Megatron-LM at tag core_v0.16.1:

    PYTHONPATH=PATH/TO/Megatron-LM OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 python make_megatron.py
"""

import io
import re
import tempfile

import torch
from make_common import describe, edit, expect, fresh, gives, refuses
from make_rig import Run

ROPE = "--swiglu --normalization RMSNorm --position-embedding-type rope "
TIED = ROPE + "--disable-bias-linear "
LLAMA = TIED + "--untie-embeddings-and-output-weights "
TO_HF = ("--rules", "megatron-to-hf")
NO_HEAD = ("--exclude", "lm_head.weight")
MOMENTS = ("--state", "all", "--include", "optimizer.*.exp_avg*")
TRACKER = "input/latest_checkpointed_iteration.txt"

TO_HF_RULES = """\
[[unfuse]]
from = "{p}.linear_qkv.weight"
to = ["{p}.q_proj.weight", "{p}.k_proj.weight", "{p}.v_proj.weight"]
dim = 0
sizes = [16, 8, 8]
groups = 2

[[unfuse]]
from = "{p}.linear_fc1.weight"
to = ["{p}.gate_proj.weight", "{p}.up_proj.weight"]
dim = 0
sizes = [24, 24]
""" + "".join(
    f'\n[[rename]]\nfrom = "{old}"\nto = "{new}"\n'
    for old, new in [
        ("embedding.word_embeddings.weight", "model.embed_tokens.weight"),
        ("decoder.final_layernorm.weight", "model.norm.weight"),
        ("output_layer.weight", "lm_head.weight"),
        ("decoder.{p}.self_attention.linear_proj.weight", "model.{p}.self_attn.o_proj.weight"),
        ("decoder.{p}.self_attention.{rest}", "model.{p}.self_attn.{rest}"),
        ("decoder.{p}.pre_mlp_layernorm.weight", "model.{p}.post_attention_layernorm.weight"),
        ("decoder.{p}.linear_fc2.weight", "model.{p}.down_proj.weight"),
        ("decoder.{p}", "model.{p}"),
    ]
)


def rank_file(rank, iteration=20, root="input"):
    return f"{root}/iter_{iteration:07}/mp_rank_{rank}/model_optim_rng.pt"


def reshard(tp, pp, *flags):
    return ["reshard", "input", "out/r", "--tp", str(tp), "--pp", str(pp), *flags]


def back(file, tp, pp, *flags):
    return gives(file, *flags, src="out/r", first=[reshard(tp, pp)])


def latest(word, **prepare):
    return {**({"prepare": prepare} if prepare else {}), "args": ["latest", "input"], "stdout_has": [word]}


def elsewhere(flags, **options):
    """A job whose files are thrown away."""
    with tempfile.TemporaryDirectory() as scratch:
        return Run(scratch, flags, **options)


def start(name, flags, family=None, config=None, **options):
    case = fresh(name)
    run = Run(case, flags, **options)
    expect(case, "model.json", run.model)
    if family:
        run.hf = run.as_hf(family, **config or {})
        expect(case, "hf.json", run.hf)
    return case, run


def engine_name(name):
    """The name that a tensor has when the layers come from Transformer Engine."""
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")


def main():
    case, run = start("llama-tp2-pp2-bf16", LLAMA + "--bf16", "Llama", tp=2, pp=2, layers=4, optim=True)
    expect(case, "moments.json", run.moments)
    expect(case, "hf-61.json", {k: v[:61] if re.search("embed|lm_head", k) else v for k, v in run.hf.items()})
    (case / "to-hf.toml").write_text(TO_HF_RULES)
    describe(
        case,
        "Grouped QKV, gate|up in every rank, stage-local layer numbers, 61 tokens padded to 64, Adam moments.",
        run.origin,
        [
            gives("model.json"),
            gives("model.json", src="input/iter_0000020"),
            gives("hf.json", *TO_HF),
            gives("hf.json", "--rules", "to-hf.toml"),
            gives("hf-61.json", *TO_HF, "--vocab-size", "61"),
            {
                "args": ["convert", "input", "out/hf", "--to", "hf", *TO_HF],
                "tensors": {"out/hf/*.safetensors": "hf.json"},
            },
            gives("moments.json", *MOMENTS),
            back("model.json", 1, 4),
            back("hf.json", 2, 1, *TO_HF),
            {"args": reshard(3, 1), "fails_naming": ["3"]},
            refuses(["mp_rank_01_001"], "--step", "20", prepare={"remove": ["input/iter_0000020/mp_rank_01_001"]}),
            refuses(
                ["mp_rank_01_00"],
                "--step",
                "20",
                prepare={"remove": [f"input/iter_0000020/mp_rank_01_00{p}" for p in (0, 1)]},
            ),
            refuses(["mp_rank_00_001"], "--step", "20", prepare={"truncate": {rank_file("00_001"): 40000}}),
        ],
    )

    size = dict(layers=4, heads=8, groups=4, head_dim=2, ffn=20)
    case, run = start("llama-tp4-reshard", LLAMA, "Llama", tp=4, **size)
    other = elsewhere(LLAMA, tp=2, pp=2, **size)
    other.same_as(run)
    checks = [gives("model.json"), gives("hf.json", *TO_HF), back("model.json", 1, 1), back("model.json", 4, 2)]
    for (t, p), tensors in sorted(other.local.items()):
        expect(case, f"tp{t}-pp{p}.json", tensors)
        checks.append(gives(f"tp{t}-pp{p}.json", src=rank_file(f"{t:02}_{p:03}", root="out/r"), first=[reshard(2, 2)]))
    describe(
        case,
        "Each file of a reshard to tp=2 pp=2 holds what Megatron's own rank holds.",
        run.origin + " Per-rank values: a real tp=2 pp=2 job with the same weights.",
        checks,
    )

    case = fresh("hf-llama-to-megatron")
    run.hf_model.save_pretrained(case / "input")
    expect(case, "hf.json", run.hf)
    layers = {k: v for k, v in run.model.items() if k.startswith("decoder.")}
    expect(case, "local.json", layers)
    expect(case, "engine.json", {engine_name(k): v for k, v in layers.items()})
    first, local = ([reshard(2, 2, "--to", "megatron", "--rules", f"hf-to-megatron{x}")] for x in ("", "-local"))
    describe(
        case,
        "A Hugging Face Llama becomes Megatron shards.",
        "transformers save_pretrained. Expected: a live Megatron-LM core_v0.16.1 model with the same logits "
        "(engine.json: its norms renamed by script).",
        [
            gives("local.json", "--include", "decoder.*", src="out/r", first=local),
            gives("engine.json", "--include", "decoder.*", src="out/r", first=first),
            gives("hf.json", *TO_HF, "--vocab-size", "64", src="out/r", first=first),
        ],
    )

    size = dict(layers=8, hidden=8, heads=2, groups=2, ffn=10, vocab=29, pad_to=16)
    case, run = start("gpt2-tied-virtual-stages", "--num-layers-per-virtual-pipeline-stage 2", tp=2, pp=2, **size)
    run.same_as(elsewhere("", **size))
    describe(
        case,
        "model0/model1 chunks interleave across stages; biases, position table, tied output layer, no gate.",
        run.origin,
        [gives("model.json"), back("model.json", 1, 2)],
    )

    case, run = start("qwen2-tied-tp2-pp2", TIED + "--add-qkv-bias", "Qwen2", tp=2, pp=2, heads=6, hidden=24)
    describe(
        case,
        "QKV biases interleave like the weights; the last stage has a copy of the tied embedding.",
        run.origin,
        [gives("model.json"), gives("hf.json", *TO_HF, *NO_HEAD), back("model.json", 2, 1)],
    )

    case, run = start(
        "qwen3-release-uneven-stages",
        LLAMA + "--qk-layernorm --decoder-first-pipeline-num-layers 1",
        "Qwen3",
        tp=2,
        pp=2,
        layers=4,
        hidden=10,
        head_dim=6,
        release=True,
    )
    describe(
        case,
        "The tracker says 'release'; stages of 1 and 3 layers; heads x head size is not the hidden size.",
        run.origin,
        [gives("model.json"), gives("hf.json", *TO_HF), latest("release")],
    )

    case, run = start(
        "mixtral-ep2", LLAMA + "--num-experts 4 --moe-router-topk 2", "Mixtral", dict(num_local_experts=4), ep=2, ffn=10
    )
    describe(
        case,
        "mp_rank_00_001 is an expert rank here, not a stage; experts are numbered from 0 in each file.",
        run.origin,
        [
            gives("model.json"),
            gives("hf.json", *TO_HF),
            refuses(["mp_rank_00_001"], "--step", "20", prepare={"remove": ["input/iter_0000020/mp_rank_00_001"]}),
        ],
    )

    case, run = start("legacy-tied-tp2-pp2", TIED + "--use-legacy-models", "Llama", tp=2, pp=2)
    describe(
        case,
        "The nested language_model layout, with word_embeddings_for_head on the last stage.",
        run.origin,
        [gives("model.json"), gives("hf.json", *TO_HF, *NO_HEAD)],
    )

    case, run = start("engine-names-tp2", LLAMA, "Llama", tp=2)
    for t in (0, 1):

        def rewrite(content, t=t):
            extra = [io.BytesIO(b"rank %d" % t), torch.full((5 + t,), t, dtype=torch.uint8)]
            content["model"] = {
                engine_name(k): extra["mlp" in k] if v is None else v for k, v in content["model"].items()
            }
            content["args"].transformer_impl = "transformer_engine"

        edit(case / rank_file(f"{t:02}"), rewrite)
    expect(case, "model.json", {engine_name(k): v for k, v in run.model.items()})
    describe(
        case,
        "Norms named layer_norm_weight inside linear layers stay whole; _extra_state is no weight.",
        run.origin + " A script then gave the files Transformer Engine's names and made-up _extra_state values.",
        [gives("model.json"), gives("hf.json", *TO_HF)],
    )

    case, run = start(
        "distributed-optimizer-tp2-dp2",
        LLAMA + "--bf16 --use-distributed-optimizer",
        "Llama",
        tp=2,
        dp=2,
        layers=1,
        optim=True,
    )
    describe(
        case,
        "Every weight is a view into one flat buffer, and distrib_optim.pt lies beside each rank's file.",
        run.origin,
        [gives("model.json"), gives("hf.json", *TO_HF)],
    )

    size = dict(layers=1, hidden=8, heads=2, groups=2, ffn=6, vocab=13, pad_to=8)
    case, run = start("iterations", LLAMA, tp=2, saves=(20, 100), optim=True, **size)
    expect(case, "iter20.json", run.whole[20])
    half = ["input/iter_0000100/mp_rank_01"]
    describe(
        case,
        "Two iterations; unfinished saves, a lost tracker, and files of different steps in one folder.",
        run.origin + ".",
        [
            latest("iter_0000100"),
            latest("iter_0000100", remove=[TRACKER]),
            latest("iter_0000100", write={TRACKER: "100\n"}),
            latest("iter_0000020", remove=half, write={TRACKER: "20"}),
            latest("iter_0000020", remove=[TRACKER], truncate={rank_file("01", 100): 9000}),
            latest("iter_0000100", mkdir=["input/iter_0000200/mp_rank_00"]),
            gives("model.json"),
            gives("iter20.json", "--step", "20"),
            refuses(["mp_rank_01"], "--step", "100", prepare={"copy": {rank_file("01", 100): rank_file("01", 20)}}),
        ],
    )

    case, run = start("copies-drifted", LLAMA, tp=2, **size)
    name = "decoder.layers.0.pre_mlp_layernorm.weight"
    edit(case / rank_file("01"), lambda content: content["model"][name][3].add_(1e-3))
    (case / "first-copy.toml").write_text('[[split]]\nname = "*layernorm.weight"\nranks = [0]\n')
    describe(
        case,
        "One norm differs between ranks: refused until a rule says which copy counts.",
        run.origin + ". A script then changed one value in rank 1.",
        [refuses([name]), gives("model.json", "--rules", "first-copy.toml")],
    )


if __name__ == "__main__":
    main()
