"""Makes the `trainers` family: runs that the trainers' own checkpoint code saved on CPU.

Usage: PYTHONPATH=tests/corpus:TRAINERS python tests/corpus/trainers/make.py [CASE...]

Run it in the environment of tests/interop/requirements-torch.txt. TRAINERS is a folder that `pip install --no-deps
--target` filled with the releases that the cases name, and with dacite, omegaconf, torchdata,
torch_checkpointing and tyro.
"""

import collections
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", USE_HF="1")
os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
import transformers
from make_case import Case, tiny
from make_stand_ins import stand_in

CASES = {}
LIVE = "Expected values are the live model's tensors."
TOKENS = torch.tensor([[1, 3, 4, 5, 2]])


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def llama():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    return tiny("llama", num_hidden_layers=1, num_key_value_heads=1, **sizes).train()


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({word: index for index, word in enumerate("pseabcde"[:7])}, "p")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="p", bos_token="s", eos_token="e"
    )


def train(model, optimizer):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def join_one_rank():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def finds(case, root, save, **keys):
    case.check("latest", root, stdout_has=[save + "\n"], **keys)


@case
def torchtune_epochs():
    stand_in("torchao datasets tiktoken sentencepiece torchvision kagglehub blobfile torchtune.datasets")
    from torchtune.models.convert_weights import hf_to_tune
    from torchtune.training import FullModelHFCheckpointer

    about = "Epochs 9 and 10 of a full fine-tune. The run's one recipe state lies beside them."
    with Case("torchtune-epochs", about, f"FullModelHFCheckpointer of torchtune 0.6.1. {LIVE}") as case:
        model = llama()
        optimizer = torch.optim.AdamW(model.parameters())
        base = tempfile.mkdtemp()
        model.save_pretrained(base)
        saver = FullModelHFCheckpointer(base, ["model.safetensors"], "LLAMA3", "input")
        saver.load_checkpoint()
        for epoch in (9, 10):
            train(model, optimizer)
            weights = hf_to_tune(model.state_dict(), num_heads=2, num_kv_heads=1, dim=8)
            progress = {"seed": 0, "epochs_run": epoch + 1, "total_epochs": 12, "max_steps_per_epoch": None}
            state = {"model": weights, "optimizer": optimizer.state_dict(), **progress}
            saver.save_checkpoint(state, epoch, intermediate_checkpoint=True)
        case.expect(model.state_dict())
        finds(case, "input", "epoch_10")
        case.converts("input")


@case
def torchtune_lora():
    stand_in("torchao datasets tiktoken sentencepiece torchvision kagglehub blobfile torchtune.datasets")
    from torchtune.training import FullModelHFCheckpointer

    about = "A LoRA save: the merged model, peft's adapter and torchtune's own adapter, all in one folder."
    with Case("torchtune-lora", about, f"FullModelHFCheckpointer of torchtune 0.6.1. {LIVE}") as case:
        model = llama()
        base = tempfile.mkdtemp()
        model.save_pretrained(base)
        saver = FullModelHFCheckpointer(base, ["model.safetensors"], "LLAMA3", "input")
        state = {
            "model": saver.load_checkpoint()["model"],
            "adapter": {
                "layers.0.attn.v_proj.lora_a.weight": torch.rand(2, 8),
                "layers.0.attn.v_proj.lora_b.weight": torch.rand(4, 2),
            },
            "adapter_config": {"r": 2, "lora_alpha": 4, "target_modules": ["v_proj"], "peft_type": "LORA"},
        }
        saver.save_checkpoint(state, 0)
        case.expect(model.state_dict())
        case.converts("input")


@case
def torchtune_shards():
    """Needs torchtune 0.4.0, so it is made only when it is named."""
    stand_in("torchao datasets tiktoken sentencepiece torchvision kagglehub blobfile torchtune.datasets")
    from torchtune.training import FullModelHFCheckpointer

    about = "Two epochs in one folder, each in two shards with no index: torch files in pt/, safetensors in safe/."
    with Case("torchtune-shards", about, f"FullModelHFCheckpointer of torchtune 0.4.0. {LIVE}") as case:
        for epoch in (9, 10):
            model = llama()
            base = tempfile.mkdtemp()
            model.save_pretrained(base, max_shard_size=1200)
            shards = sorted(path.name for path in Path(base).glob("*.safetensors"))
            for folder in ("pt", "safe"):
                os.makedirs(f"input/{folder}", exist_ok=True)
                saver = FullModelHFCheckpointer(
                    base, shards, "LLAMA3", f"input/{folder}", safe_serialization=folder == "safe"
                )
                saver.save_checkpoint(saver.load_checkpoint(), epoch)
            case.expect(model.state_dict(), f"epoch-{epoch}.json")
        finds(case, "input/pt", "hf_model_0001_10.pt")
        case.converts("input/pt", to="epoch-10.json")
        case.converts("input/safe", to="epoch-10.json")
        case.converts("input/pt/hf_model_0002_9.pt", to="epoch-9.json")
        case.round_trip("input/pt", "out/hf", "--to", "hf", to="epoch-10.json")
        unfinished = {"remove": ["input/pt/hf_model_0002_10.pt"]}
        finds(case, "input/pt", "hf_model_0001_9.pt", prepare=unfinished)
        case.refuses("input/pt/hf_model_0001_10.pt", naming=["hf_model_0002_10.pt"], prepare=unfinished)


@case
def torchtune_async():
    stand_in("torchao datasets tiktoken sentencepiece torchvision kagglehub blobfile torchtune.datasets")
    from torchtune.training.checkpointing._checkpointer import DistributedCheckpointer

    join_one_rank()
    about = "The DCP folder that a recipe saves with enable_async_checkpointing."
    with Case("torchtune-async", about, f"DistributedCheckpointer of torchtune 0.6.1, one rank. {LIVE}") as case:
        model = torch.nn.Linear(3, 2, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        progress = {"seed": 0, "epochs_run": 1, "total_epochs": 3, "max_steps_per_epoch": None}
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **progress}
        DistributedCheckpointer("base", "input").save_checkpoint(state, 0)
        case.expect(model.state_dict())
        finds(case, "input", "dist_epoch_0")
        case.converts("input")


@case
def colossalai_booster():
    stand_in("bitsandbytes triton galore_torch tensornvme colossalai.kernel colossalai.shardformer colossalai.zero")
    stand_in("colossalai.booster.plugin colossalai.quantization colossalai.lazy colossalai.pipeline")
    from colossalai.booster import Booster

    about = "A save as Colossal-LLaMA lays it out: sharded weights in modeling/, and a sharded optimizer beside them."
    origin = f"Booster of ColossalAI 0.5.0 with no plugin, called as Colossal-LLaMA's ckpt_io.py calls it. {LIVE}"
    with Case("colossalai-booster", about, origin) as case:
        model = llama()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        booster = Booster(device="cpu")
        for epoch, step in ((0, 10), (1, 2)):
            train(model, optimizer)
            save = f"input/epoch-{epoch}_step-{step}"
            booster.save_model(model, f"{save}/modeling", shard=True)
            booster.save_optimizer(optimizer, f"{save}/optimizer", shard=True)
            booster.save_lr_scheduler(scheduler, f"{save}/lr_scheduler")
            progress = {"epoch": epoch, "step": step, "sample_start_index": step}
            Path(save, "running_states.json").write_text(json.dumps(progress))
        case.expect(model.state_dict())
        finds(case, "input", "epoch-1_step-2")
        case.converts("input")


@case
def openrlhf_sft():
    stand_in("flash_attn datasets ray pylatexenc")
    import deepspeed
    from openrlhf.utils.deepspeed.deepspeed import DeepspeedStrategy

    join_one_rank()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo alone; compiles nothing.
    torch.cuda.synchronize = lambda: None
    about = "ZeRO tags, each with an export called TAG_hf beside it."
    origin = f"DeepspeedStrategy of OpenRLHF 0.11.0 on DeepSpeed 0.20.3, one rank (torch.cuda stubbed). {LIVE}"
    with Case("openrlhf-sft", about, origin) as case:
        model = llama()
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        settings = SimpleNamespace(param_dtype="bf16", zero_stage=2, tensor_parallel_size=1)
        strategy = DeepspeedStrategy(args=SimpleNamespace(ds=settings, train=None))
        for step in (1, 2):
            engine.backward(engine(TOKENS, labels=TOKENS).loss)
            engine.step()
            strategy.save_ckpt(engine, "input", f"global_step{step}", client_state={"consumed_samples": step})
            strategy.save_model(engine, tokenizer(), f"input/global_step{step}_hf")
        for script in Path("input").glob("*.py"):
            script.unlink()
        case.expect(model.state_dict())
        finds(case, "input", "global_step2")
        case.converts("input")


@case
def torchtitan_run():
    stand_in("spmd_types triton torch_remat torch_checkpointing torchtitan.models torchtitan.distributed")
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optim.ema import EMA
    from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    join_one_rank()
    about = "A full save with an average of the weights, then the last step, which by default holds the weights alone."
    with Case("torchtitan-run", about, f"CheckpointManager of torchtitan 0.4.0, one rank. {LIVE}") as case:
        model = torch.nn.ModuleDict({"output": torch.nn.Linear(3, 2, bias=False)})
        adam = AdamW.Config(pattern=".*", fused=False)
        optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
        schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=2)
        average = EMA.Config(decays=[0.5]).build(model_parts=[model])
        progress = {}
        saver = CheckpointManager.Config(interval=1, keep_latest_k=0).build(
            model_parts=[model],
            optimizers=optimizers,
            lr_schedulers=schedulers,
            ema=average,
            extra_states={"train_state": progress, "dataloader": {"dp_rank_0": b"position"}},
            sd_adapter=None,
            base_folder="input",
        )
        for step in (1, 2):
            model.output(torch.ones(3)).sum().backward()
            optimizers.step()
            schedulers.step()
            progress.update(step=step, ntokens_seen=3 * step)
            saver.save(step, last_step=step == 2)
            case.expect(model.state_dict(), f"step-{step}.json")
        finds(case, "input", "step-1")
        case.converts("input/checkpoint/step-1", to="step-1.json")
        case.converts("input", to="step-2.json")


@case
def torchtitan_rank_files():
    about = "A file for each of two FSDP2 ranks, from torchtitan's second checkpoint manager."
    origin = (
        "TorchCheckpointingManager of torchtitan 0.4.0 on torch_checkpointing 0.1.1, two CPU ranks (saving "
        f"synchronously, with no direct I/O, and with the metadata gathered on the CPU). {LIVE}"
    )
    with Case("torchtitan-rank-files", about, origin) as case:
        model = torch.nn.Sequential(collections.OrderedDict(output=torch.nn.Linear(3, 5)))
        case.expect(model.state_dict())
        rendezvous = Path(tempfile.mkdtemp(), "rendezvous")
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=save_rank_files, args=(model, rank, rendezvous)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
        save = "input/checkpoint/step-1"
        finds(case, "input", "step-1")
        case.converts("input")
        case.converts(f"{save}/model_1.pt")
        case.round_trip("input", "out/dcp", "--to", "dcp", "--state", "all")
        case.check("inspect", "input", "--state", "all", stdout_has=["optimizer.output.weight.exp_avg"])
        case.refuses("input", naming=["model_1.pt"], prepare={"remove": [f"{save}/model_1.pt"]})


def save_rank_files(model, rank, rendezvous):
    stand_in("spmd_types triton torch_remat torchtitan.models torchtitan.distributed")
    from torch.distributed.fsdp import fully_shard
    from torchtitan.components.checkpointer import torch_checkpointing as backend
    from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=2)
    os.O_DIRECT = 0
    backend._async_save_config = lambda: backend._sync_save_config(use_barrier=False)
    make_tensor = torch.tensor
    torch.tensor = lambda *args, device=None, **kwargs: make_tensor(*args, **kwargs)
    torch.Tensor.cuda = lambda self: self

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    adam = AdamW.Config(pattern=".*", fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    saver = backend.TorchCheckpointingManager.Config(interval=1, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=2),
        ema=None,
        extra_states={"train_state": {"step": 1}},
        sd_adapter=None,
        base_folder=os.path.abspath("input"),
    )
    saver.save(1)
    dist.barrier()
    saver.close()


@case
def nemo_unfinished():
    stand_in(
        "hydra wget wrapt text_unidecode nemo.collections nemo.core nemo.lightning nemo.utils.callbacks.dist_ckpt_io"
    )
    stand_in("nemo.utils.callbacks.cuda_graph nemo.utils.callbacks.preemption")
    import lightning
    from nemo.utils.callbacks.nemo_model_checkpoint import NeMoModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(3, 2)

        def training_step(self, batch):
            loss = self.head(batch).square().sum()
            self.log("val_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Killed(NeMoModelCheckpoint):
        """Stops the job in its third epoch, after the file is written and before its marker is removed."""

        def _get_finalize_save_checkpoint_callback(self, trainer, filepath, global_step):
            if global_step == 3:
                return sys.exit
            case.expect(trainer.lightning_module.state_dict())
            return super()._get_finalize_save_checkpoint_callback(trainer, filepath, global_step)

    about = "A job that was stopped during a save, so that the save's -unfinished marker is still there."
    origin = f"NeMoModelCheckpoint of NeMo 3.0.0 on lightning 2.6.6, with exp_manager's file names. {LIVE}"
    with Case("nemo-unfinished", about, origin) as case:
        name = "asr--{val_loss:.4f}-{epoch}"
        Killed.CHECKPOINT_NAME_LAST = name + "-last"
        saver = Killed(dirpath="input/checkpoints", filename=name, monitor="val_loss", save_top_k=3, save_last=True)
        saver.dirpath = "input/checkpoints"  # The saves record it, so it is made relative again.
        trainer = lightning.Trainer(max_epochs=3, callbacks=[saver], logger=False, enable_progress_bar=False)
        try:
            trainer.fit(Model(), torch.utils.data.DataLoader([torch.ones(3)]))
        except SystemExit:
            pass
        case.check("latest", "input", stdout_has=["epoch=1-last.ckpt"], warns_naming=["-unfinished"])
        last = str(next(Path("input").rglob("*-last.ckpt")))
        case.converts(last)
        average = last.replace(".ckpt", "-EMA.ckpt")
        finds(case, "input", "epoch=1-last.ckpt", prepare={"copy": {average: last}})


@case
def nemo_megatron():
    from megatron.core import dist_checkpointing

    join_one_rank()
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    about = "NeMo 2's folders, whose names hold a loss and a count of samples. The last is marked as unfinished."
    origin = (
        "dist_checkpointing.save of megatron-core 0.16.1 (torch.cuda stubbed), with the keys and folders that "
        f"NeMo 2.5.3's MegatronStrategy and ModelCheckpoint use, which the script arranged. {LIVE}"
    )
    with Case("nemo-megatron", about, origin) as case:
        saves = {
            9: "gpt--val_loss=2.5000-epoch=0-consumed_samples=72.0",
            10: "gpt--val_loss=0.0000-epoch=0-consumed_samples=80.0-last",
            11: "gpt--val_loss=1.5000-epoch=0-consumed_samples=88.0",
        }
        for step, name in saves.items():
            key = "module.output_layer.weight"
            weight = torch.rand(2, 3)
            state = {
                "epoch": 0,
                "global_step": step,
                "pytorch-lightning_version": "2.4.0",
                "state_dict": {},
                "sharded_state_dict": {key: dist_checkpointing.ShardedTensor.from_rank_offsets(key, weight)},
            }
            save = Path("input/checkpoints", name)
            (save / "weights").mkdir(parents=True)
            dist_checkpointing.save(state, str(save / "weights"))
            if step == 11:
                Path(f"{save}-unfinished").touch()
                continue
            (save / "context").mkdir()
            (save / "context/model.yaml").write_text("_target_: nemo.collections.llm.gpt.model.base.GPTModel\n")
            case.expect({key: weight})
        finds(case, "input", saves[10], warns_naming=["-unfinished"])
        finds(case, "input", saves[11], prepare={"remove": [f"input/checkpoints/{saves[11]}-unfinished"]})
        case.converts(f"input/checkpoints/{saves[10]}")


@case
def trl_lora():
    stand_in("datasets pyarrow pandas")
    import peft
    from trl import SFTConfig, SFTTrainer

    SFTTrainer._send_telemetry = lambda self: None
    SFTTrainer.create_model_card = lambda self, model_name: None
    about = "A LoRA save that has the frozen reference adapter in ref/."
    origin = f"SFTTrainer of TRL 1.20.0; the script added the adapter `ref` as DPOTrainer does. {LIVE}"
    with Case("trl-lora", about, origin) as case:
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(llama(), config)
        model.add_adapter("ref", config)
        import datasets

        class Rows(list, datasets.Dataset):
            column_names = ("input_ids", "labels")

        arguments = SFTConfig(
            "input",
            max_steps=2,
            save_steps=2,
            use_cpu=True,
            bf16=False,
            loss_type="nll",
            report_to=[],
            gradient_checkpointing=False,
            remove_unused_columns=False,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        rows = Rows([{"input_ids": TOKENS[0].tolist(), "labels": TOKENS[0].tolist()}])
        SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer()).train()
        for card in Path("input").rglob("README.md"):
            card.unlink()
        case.expect(peft.get_peft_model_state_dict(model))
        finds(case, "input", "checkpoint-2")
        case.converts("input")


@case
def swift_versions():
    stand_in("modelscope datasets pyarrow pandas json_repair matplotlib tensorboard scipy binpacking")
    from swift.model import get_model_processor
    from swift.template import get_template
    from swift.trainers import Seq2SeqTrainer, Seq2SeqTrainingArguments
    from swift.utils import add_version_to_work_dir

    about = "Two launches with one output_dir, each in a folder of its own. The second started afresh."
    origin = f"Seq2SeqTrainer and add_version_to_work_dir of ms-swift 4.6.0 on transformers 5.27.1. {LIVE}"
    with Case("swift-versions", about, origin) as case:
        base = tempfile.mkdtemp()
        llama().save_pretrained(base)
        tokenizer().save_pretrained(base)
        for steps in (3, 2):
            model, processor = get_model_processor(base, model_type="llama", torch_dtype=torch.float32)
            template = get_template(processor, template_type="default")
            template.set_mode("train")
            launch = add_version_to_work_dir("input")
            arguments = Seq2SeqTrainingArguments(
                launch,
                max_steps=steps,
                save_steps=steps,
                use_cpu=True,
                report_to=[],
                check_model=False,
                use_logits_to_keep=False,
            )
            # The saves record the arguments, so their paths are made relative again.
            for key, value in vars(arguments).items():
                if isinstance(value, str) and os.path.isabs(value):
                    setattr(arguments, key, os.path.relpath(value))
            rows = [{"input_ids": TOKENS[0].tolist(), "labels": TOKENS[0].tolist()}]
            trainer = Seq2SeqTrainer(model=model, args=arguments, template=template, train_dataset=rows)
            trainer.data_collator = transformers.default_data_collator
            trainer.train()
            # Not every checkout keeps a link.
            os.remove(f"{launch}/last-checkpoint")
        case.expect(model.state_dict())
        finds(case, "input", "checkpoint-2")
        case.converts("input")
        finds(case, "input", "checkpoint-2", prepare={"mkdir": ["input/v2-20270101-000000"]})


if __name__ == "__main__":
    # Each case gets a process of its own, since the trainers patch torch and transformers as they are imported.
    for name in sys.argv[1:] or [name for name in CASES if name != "torchtune-shards"]:
        process = multiprocessing.get_context("fork").Process(target=CASES[name])
        process.start()
        process.join()
        if process.exitcode != 0:
            sys.exit(f"{name} failed")
