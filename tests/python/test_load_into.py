"""`load_into` on live models. tests/interop has FSDP2."""

import re
from pathlib import Path

import peft
import pytest
import reslice
import torch
import transformers
from support import CORPUS
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(6)[None]


def build(kind="llama", **more):
    more = {"num_key_value_heads": 1, "tie_word_embeddings": True, "pad_token_id": 0} | more
    config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def same(model, truth):
    torch.testing.assert_close(dict(model.state_dict()), dict(truth.state_dict()), rtol=0, atol=0)


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Conv2d(4, 2, 2))


@pytest.fixture
def saved(tmp_path):
    def save(state):
        torch.save(state, tmp_path / "model.pt")
        return tmp_path / "model.pt"

    return save


def test_the_first_example_of_the_docs_runs_on_a_tied_model(tmp_path, monkeypatch):
    docs = (Path(__file__).parents[2] / "docs/python.md").read_text()
    truth, model = build(), build()
    truth.save_pretrained(tmp_path / "run/checkpoint-1")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1], {"model": model})
    same(model, truth)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("kind", "more"), [("mixtral", {"num_local_experts": 3}), ("gemma2", {"head_dim": 8}), ("gpt2", {})]
)
def test_a_published_model_computes_the_same(tmp_path, caplog, device, kind, more):
    truth = build(kind, **more)
    truth.save_pretrained(tmp_path)
    # The live model's config is enough.
    (tmp_path / "config.json").unlink()
    with torch.device(device):
        model = build(kind, **more)
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    assert reslice.load_into(model, tmp_path)[:2] == ([], [])
    same(model, truth)
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(model(TOKENS).logits, truth(TOKENS).logits)
    assert all(a is b and a.requires_grad for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert not [record for record in caplog.records if record.name == "reslice"]


def test_the_model_keeps_its_memory_dtypes_and_strides(saved):
    truth, model = net(), net().to(torch.bfloat16, memory_format=torch.channels_last)
    truth[1].num_batches_tracked += 3
    layout = [(it.data_ptr(), it.stride()) for it in model.state_dict().values()]
    loss = model[0](torch.ones(3, dtype=torch.bfloat16, requires_grad=True)).sum()
    progress = []
    state = truth.state_dict() | {"1.num_batches_tracked": torch.tensor(3.0)}
    loaded = reslice.load_into(model, saved({"model": state, "step": 7}), progress=lambda *it: progress.append(it))
    same(model, truth.bfloat16())
    assert (loaded.step, progress[-1][0]) == (7, progress[-1][1])
    assert layout == [(it.data_ptr(), it.stride()) for it in model.state_dict().values()]
    assert model[0].weight.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(reslice.Error, match="weight"):
        reslice.load_into(nn.Linear(1, 1, bias=False).half(), saved({"weight": torch.full((1, 1), 1e9)}))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_on_either_side(saved, tmp_path, prefix):
    truth = net()
    file = saved({prefix + name: it for name, it in truth.state_dict().items()})
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel
        for wrap in (lambda it: it, ddp, torch.compile, lambda it: torch.compile(ddp(it))):
            model = net()
            reslice.load_into(wrap(model), file)
            same(model, truth)
    finally:
        torch.distributed.destroy_process_group()


def test_all_that_does_not_fit_is_named_and_nothing_changes(saved):
    model, state = net(), net().state_dict()
    before = {name: it.clone() for name, it in model.state_dict().items()}
    del state["0.bias"]
    state["more"] = torch.ones(1)
    odd = {"2.bias": torch.ones(3), "0.weight": torch.ones(4, 3, dtype=torch.int8)}
    for strict in (True, False):
        with pytest.raises(reslice.MismatchError) as raised:
            reslice.load_into(model, saved(state | odd), strict=strict)
        for text in ("0.bias", "more", "2.bias: [3] in the save, [2] in the model", "0.weight: int8"):
            assert text in str(raised.value)
    with pytest.raises(reslice.MismatchError, match="strict=False"):
        reslice.load_into(model, saved(state))
    with pytest.raises(reslice.MismatchError, match="no name fits"):
        reslice.load_into(model, saved({"other": torch.ones(1)}), strict=False)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert reslice.load_into(model, saved(state), strict=False)[:2] == (["0.bias"], ["more"])
    assert torch.equal(model[0].weight, state["0.weight"]) and torch.equal(model[0].bias, before["0.bias"])


def test_ties_that_no_config_states(saved):
    model, weight = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), torch.rand(2, 2)
    model[1].weight = model[0].weight
    for state in ({"1.weight": weight}, {"0.weight": weight * 2, "1.weight": weight * 2}):
        reslice.load_into(model, saved(state))
        assert torch.equal(model[0].weight, state["1.weight"])
    with pytest.raises(reslice.MismatchError, match="0.weight and 1.weight"):
        reslice.load_into(model, saved({"0.weight": weight, "1.weight": weight + 1}))
    model[1].weight = nn.Parameter(model[0].weight.data[1:])
    reslice.load_into(model, saved({"0.weight": weight, "1.weight": weight[1:]}))
    assert torch.equal(model[0].weight, weight)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("mask", torch.eye(2), persistent=False)


class Resettable(Masked):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "mask"):
            nn.init.eye_(self.mask)


def test_buffers_that_no_save_holds_are_computed_or_refused(saved, caplog):
    truth = Masked()
    file = saved(truth.state_dict())
    with torch.device("meta"):
        masked, resettable, emptied, partial = Masked(), Resettable(), Resettable(), Resettable()
    with pytest.raises(reslice.UnsupportedError, match="mask"):
        reslice.load_into(masked, file)
    assert masked.weight.is_meta
    reslice.load_into(resettable, file)
    same(resettable, truth)
    assert torch.equal(resettable.mask, truth.mask) and not caplog.records
    emptied.to_empty(device="cpu").mask.fill_(9)
    reslice.load_into(emptied, file)
    assert "mask" in caplog.text
    assert reslice.load_into(partial, file, exclude="bias", strict=False).missing_keys == ["bias"]
    assert partial.bias.is_meta and torch.equal(partial.weight, truth.weight)


class Counting(nn.Linear):
    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


@pytest.mark.parametrize("count", [{"calls": 3}, {"calls": torch.tensor(3), "of": "x"}, torch.tensor([3])])
def test_extra_state(saved, count):
    truth, model = nn.Sequential(Counting(1, 1)), nn.Sequential(Counting(1, 1))
    truth[0].count, model[0].count = count, None
    reslice.load_into(model, saved({"model": truth.state_dict()}))
    assert model[0].count == count


def test_extra_state_that_the_save_lacks_is_reported(tmp_path, caplog):
    model = Counting(1, 1)
    model.count = 5
    reslice.save(nn.Linear(1, 1).state_dict(), tmp_path / "a.safetensors")
    reslice.load_into(model, tmp_path / "a.safetensors")
    assert model.count == 5 and "_extra_state" in caplog.text


@pytest.mark.parametrize(
    "source", ["zero/trainer-stage3-w2/input", "megatron/llama-tp2-pp2-bf16/input", "fsdp/verl-run/input"]
)
def test_a_trainers_save_gives_what_its_export_does(tmp_path, source):
    reslice.convert(CORPUS / source, tmp_path / "export", to="hf")
    truth = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.float32)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(truth.config)
    reslice.load_into(model, CORPUS / source)
    same(model, truth)


def test_a_state_dict_of_copies_is_refused(saved):
    model = nn.Linear(1, 1)
    file = saved(model.state_dict())
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(weight=module.weight.clone()))
    with pytest.raises(reslice.UnsupportedError, match="weight"):
        reslice.load_into(model, file)


def test_an_adapter_that_peft_saved_goes_into_the_active_adapter(tmp_path):
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, modules_to_save=["norm"])
        return peft.get_peft_model(build(), config)

    truth, model = adapted(), adapted()
    for parameter in truth.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    truth.save_pretrained(tmp_path)
    assert reslice.load_into(model, tmp_path, strict=False).unexpected_keys == []
    same(model, truth)
