"""Makes the `hf` family: Hugging Face model folders and safetensors files.

Needs torch, safetensors, peft, accelerate and transformers; CPU, one process. Run `python make.py`
twice: under transformers 5, and under transformers 4.46, which can still write .bin files.
"""

import hashlib
import json
import os
import struct
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from make_case import Case, digest, randomized, tiny

SAVED = f"save_pretrained of transformers {transformers.__version__} on torch {torch.__version__}"
LIVE = "Expected values are the live model's state_dict"


INDEX = "model.safetensors.index.json"


def shard_names(pattern):
    return sorted(path.name for path in Path("input").glob(pattern))


def writes_hf(c, source):
    c.check("convert", source, "out/hf", "--to", "hf", tensors={"out/hf/model.safetensors": "model.json"})
    c.check(
        "convert",
        source,
        "out/hf",
        "--to",
        "hf",
        "--max-shard-size",
        "3KB",
        tensors={"out/hf/model-000??-of-000??.safetensors": "model.json"},
    )
    c.converts(f"out/hf/{INDEX}", first=[["convert", source, "out/hf", "--to", "hf", "--max-shard-size", "3KB"]])


def version5():
    import peft

    with Case(
        "sharded",
        "Shards and their index, whole and then with a shard missing, cut short, swapped or still in Git LFS.",
        f"{SAVED}. {LIVE}.",
    ) as c:
        model = tiny("llama").bfloat16()
        model.save_pretrained("input", max_shard_size="4KB")
        c.expect(model.state_dict())
        first, second, *_, last = shard_names("*.safetensors")
        c.converts("input")
        c.converts(f"input/{INDEX}")
        c.check("inspect", "input", stdout_has=["model.layers.1.mlp.down_proj.weight", "lm_head.weight"])
        writes_hf(c, "input")
        c.round_trip("input", "out/pytorch_model.bin")
        c.converts("input", "--dtype", "fp32", to=c.expect(model.float().state_dict(), "fp32.json"))
        c.refuses("input", naming=[second], prepare={"remove": [f"input/{second}"]})
        c.check("verify", "input", fails_naming=[second], prepare={"remove": [f"input/{second}"]})
        c.refuses("input", naming=[last], prepare={"truncate": {f"input/{last}": os.path.getsize(f"input/{last}") - 2}})
        c.refuses("input", naming=[second], prepare={"copy": {f"input/{second}": f"input/{first}"}})
        data = Path("input", second).read_bytes()
        oid = hashlib.sha256(data).hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(data)}\n"
        c.refuses("input", naming=[second, "LFS"], prepare={"write": {f"input/{second}": pointer}})
        c.refuses("input", naming=[INDEX], prepare={"truncate": {f"input/{INDEX}": 200}})

    with Case(
        "index-edited",
        "An index saved by a Windows editor (CRLF, byte order mark), and one without 'metadata'.",
        f"{SAVED}; the checks rewrite the index. {LIVE}.",
    ) as c:
        model = tiny("llama", num_hidden_layers=1)
        model.save_pretrained("input", max_shard_size="7KB")
        c.expect(model.state_dict())
        text = Path("input", INDEX).read_text()
        for edited in (
            text.replace("\n", "\r\n"),
            "\ufeff" + text.replace("\n", "\r\n"),
            json.dumps({"weight_map": json.loads(text)["weight_map"]}),
        ):
            c.converts("input", prepare={"write": {f"input/{INDEX}": edited}})

    with Case(
        "tied",
        "Tied embeddings: the file has no lm_head.weight, and none is invented.",
        f"{SAVED}. {LIVE}, less lm_head.weight.",
    ) as c:
        model = tiny("qwen2", tie_word_embeddings=True)
        model.save_pretrained("input")
        c.expect({k: v for k, v in model.state_dict().items() if k != "lm_head.weight"})
        c.converts("input")
        c.converts("input/model.safetensors")

    with Case(
        "bystanders",
        "Weight files beside the real ones (an older save, a .bin, consolidated.safetensors) are not read.",
        f"{SAVED}; the other files were added by script. {LIVE}, and from_pretrained agrees.",
    ) as c:
        model, other = (tiny("mistral", num_hidden_layers=1) for _ in range(2))
        model.save_pretrained("input", max_shard_size="7KB")
        torch.save(other.state_dict(), "input/pytorch_model.bin")
        save_file({"output.weight": other.lm_head.weight.data}, "input/consolidated.safetensors")
        save_file({"lm_head.weight": other.lm_head.weight.data}, "input/model-00009-of-00009.safetensors")
        assert transformers.AutoModelForCausalLM.from_pretrained("input").lm_head.weight.equal(model.lm_head.weight)
        c.expect(model.state_dict())
        c.converts("input")
        c.converts("input/pytorch_model.bin", to=c.expect(other.state_dict(), "bin.json"))

    with Case(
        "hub-cache",
        "A hub cache snapshot: every file is a relative link to a blob that is named by its hash.",
        f"{SAVED}, laid out by script as the hub cache does; the checks make the links. {LIVE}.",
    ) as c:
        model = tiny("llama", num_hidden_layers=1).half()
        model.save_pretrained("plain", max_shard_size="4KB")
        snapshot, links = "input/snapshots/" + hashlib.sha1(b"revision").hexdigest(), {}
        os.mkdir("input/blobs")
        for path in sorted(Path("plain").iterdir()):
            blob = hashlib.sha256(path.read_bytes()).hexdigest()
            path.rename(f"input/blobs/{blob}")
            links[f"{snapshot}/{path.name}"] = f"../../blobs/{blob}"
        os.rmdir("plain")
        c.expect(model.state_dict())
        c.converts(snapshot, prepare={"symlink": links})
        c.converts(f"{snapshot}/{INDEX}", prepare={"symlink": links})
        shard = next(name for name in links if "00002-of" in name)
        c.refuses(snapshot, naming=[Path(shard).name], prepare={"symlink": links | {shard: "../../blobs/gone"}})

    with Case(
        "peft-adapter",
        "A LoRA adapter folder in both of its forms.",
        f"save_pretrained of peft {peft.__version__}, less its model card. Expected values are the live "
        "adapter's tensors.",
    ) as c:
        model = randomized(
            peft.get_peft_model(tiny("llama"), peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
        )
        c.expect({k.replace(".default", ""): v for k, v in model.state_dict().items() if "lora_" in k})
        for folder, safe in (("input/safetensors", True), ("input/bin", False)):
            model.save_pretrained(folder, safe_serialization=safe)
            os.remove(f"{folder}/README.md")
            c.converts(folder)

    with Case(
        "trainer",
        "Trainer's checkpoint-N folders, where optimizer.pt, rng_state.pth and training_args.bin are not weights.",
        f"Trainer of transformers {transformers.__version__}, ten steps on CPU. {LIVE} at each save.",
    ) as c:

        class Record(transformers.TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                c.expect(model.state_dict(), f"step{state.global_step}.json")

        args = transformers.TrainingArguments(
            "input",
            max_steps=10,
            save_steps=9,
            use_cpu=True,
            report_to=[],
            learning_rate=0.01,
            per_device_train_batch_size=2,
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 37, (8, 5))]
        transformers.Trainer(tiny("llama", num_hidden_layers=1), args, train_dataset=data, callbacks=[Record()]).train()
        c.check("latest", "input", stdout_has=["checkpoint-10"], prepare={"mtime": {"input/checkpoint-10": 1000}})
        c.converts("input", to="step10.json")
        c.converts("input/checkpoint-9", to="step9.json")
        c.converts("input", "--step", "9", to="step9.json")
        c.check(
            "latest",
            "input",
            stdout_has=["checkpoint-9"],
            prepare={"remove": ["input/checkpoint-10/model.safetensors"]},
        )
        c.check(
            "latest",
            "input",
            stdout_has=["checkpoint-9"],
            prepare={"remove": ["input/checkpoint-10/trainer_state.json"]},
        )

    with Case(
        "safetensors-headers",
        "Headers that other writers produce and the safetensors library accepts, and two it refuses.",
        "Assembled by script; safetensors' load_file accepts or refuses each as the checks do. Expected "
        "values are the live tensors.",
    ) as c:
        state = {
            "mask": torch.rand(3) > 0.5,
            "weight": torch.randn(3, 5),
            "none": torch.zeros(0, 2),
            "step": torch.tensor(7),
        }
        header, body = {}, b""
        for name, tensor in state.items():
            data = tensor.numpy().tobytes()
            header[name] = {
                "shape": list(tensor.shape),
                "data_offsets": [len(body), len(body) + len(data)],
                "dtype": digest(tensor).split()[0],
            }
            body += data
        files = {
            "unaligned": json.dumps(header, indent=1),
            "reversed": json.dumps(dict(reversed(header.items()))),
            "null-metadata": json.dumps(header | {"__metadata__": None}),
            "bad-shape": json.dumps(header | {"weight": header["weight"] | {"shape": [4, 5]}}),
            "bad-dtype": json.dumps(header | {"weight": header["weight"] | {"dtype": "Q4"}}),
        }
        c.expect(state)
        for name, text in files.items():
            Path(path := f"input/{name}.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode() + body)
            if name.startswith("bad"):
                c.refuses(path, naming=[f"{name}.safetensors"])
            else:
                assert load_file(path)["weight"].equal(state["weight"])
                c.converts(path)


def version4():
    with Case("sharded-bin", "pytorch_model-*.bin shards and their index.", f"{SAVED}. {LIVE}.") as c:
        model = tiny("llama").half()
        model.save_pretrained("input", max_shard_size="4KB", safe_serialization=False)
        c.expect(model.state_dict())
        second = shard_names("*.bin")[1]
        c.converts("input")
        c.converts("input/pytorch_model.bin.index.json")
        writes_hf(c, "input")
        c.refuses("input", naming=[second], prepare={"remove": [f"input/{second}"]})
        c.refuses("input", naming=[second], prepare={"truncate": {f"input/{second}": 2000}})

    with Case(
        "tied-bin",
        "Tied embeddings in a .bin: two names for one storage, and a single file gets both.",
        f"{SAVED}. {LIVE}.",
    ) as c:
        model = tiny("llama", tie_word_embeddings=True)
        model.save_pretrained("input", safe_serialization=False)
        c.expect(model.state_dict())
        c.converts("input")


if __name__ == "__main__":
    version4() if transformers.__version__.startswith("4.") else version5()
