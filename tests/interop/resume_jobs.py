"""Real jobs that train a tiny Llama, save, and resume. Each notes its live state after every step."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import DistributedType
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

STOP, END = 3, 6
WARMUP, HORIZON = 2, 9  # no two of the steps 1, 3, 4, 5 and 6 have the same rate
SOURCE_ADAM = {"lr": 0.02, "weight_decay": 0.1, "betas": (0.9, 0.95), "eps": 1e-6}
TARGET_ADAM = {"lr": 0.03, "weight_decay": 0.05, "betas": (0.8, 0.99), "eps": 1e-7}  # loading must replace them all
VOCAB, BATCH = 29, 6
ROWS = torch.randint(VOCAB, (HORIZON * BATCH, 8), generator=torch.Generator().manual_seed(0))
MOMENTS = ("exp_avg", "exp_avg_sq")
SETTINGS = ("lr", "weight_decay", "betas", "eps")


@dataclass
class Job:
    train: str  # the function that runs it
    world: int
    zero: dict | None = None  # DeepSpeed's zero_optimization
    norms_first: bool = False  # the order of the two parameter groups
    fsdp: str = ""  # Trainer's state_dict_type


@dataclass
class Model:
    bf16: bool = False
    tied: bool = False
    frozen: str = ""  # a parameter that is not trained
    norm_rate: float = 1.0  # the norms' share of the learning rate; Trainer has one rate for both groups
    lora: bool = False
    has_experts: bool = False


@dataclass
class Run:
    """One start of a job, and what was seen in it."""

    model: Model
    job: Job
    folder: Path  # the run's root
    adam: dict
    seed: int
    until: int
    save_at: int | None = None
    load: Path | None = None
    states: dict = field(default_factory=dict)  # step: {what: value}
    losses: list = field(default_factory=list)

    def save_path(self, step: int) -> Path:
        """Where the job keeps a save, which is also what its loader is given."""
        names = {"engine": "checkpoints", "trainer": f"checkpoint-{step}"}
        return self.folder / names.get(self.job.train, f"step-{step}")


def model_of(run: Run) -> torch.nn.Module:
    """q and o, k and v, gate and up, and all the norms have equal shapes: a swap among them loads without an error."""
    torch.manual_seed(0 if run.model.lora else run.seed)  # An adapter's jobs share their base.
    kind = {"model_type": "mixtral", "num_local_experts": 2} if run.model.has_experts else {"model_type": "llama"}
    config = AutoConfig.for_model(
        **kind,
        vocab_size=VOCAB,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=11,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        tie_word_embeddings=run.model.tied,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    if run.model.frozen:
        model.get_parameter(run.model.frozen).requires_grad_(False)
    if run.model.lora:
        torch.manual_seed(run.seed)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        )

    def note_loss(_module, _args, inputs, output) -> None:
        loss = torch.nn.functional.cross_entropy(output.logits.detach().float()[:, :-1].mT, inputs["labels"][:, 1:])
        if dist.is_initialized():
            dist.all_reduce(loss)
        run.losses.append(loss.item() / run.job.world)

    model.register_forward_hook(note_loss, with_kwargs=True)
    return model


def optimizer_of(run: Run, model: torch.nn.Module) -> tuple:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1]},
        {
            "params": [p for p in trained if p.dim() == 1],
            "lr": run.adam["lr"] * run.model.norm_rate,
            "weight_decay": 0.0,
        },
    ]
    optimizer = torch.optim.AdamW(groups[::-1] if run.job.norms_first else groups, **run.adam)
    return optimizer, get_linear_schedule_with_warmup(optimizer, WARMUP, HORIZON)


def batch(step: int) -> dict:
    rows = ROWS[step * BATCH : (step + 1) * BATCH].chunk(dist.get_world_size())[dist.get_rank()]
    return {"input_ids": rows, "labels": rows}


def ds_config(run: Run) -> dict:
    buckets = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096, "stage3_param_persistence_threshold": 8}
    return {
        "train_micro_batch_size_per_gpu": BATCH // run.job.world,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": run.model.bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {**buckets, "overlap_comm": False, **run.job.zero},
    }


def torch_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    def whole(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    state = {}
    for name, param in model.named_parameters():
        state[f"weight of {name}"] = whole(param)
        if own := optimizer.state.get(param):
            state |= {f"{key} of {name}": whole(own[key]) for key in MOMENTS}
            state |= {f"{key} of {name}": groups[param][key] for key in SETTINGS}
            state[f"step of {name}"] = float(own["step"])
    return state


def zero_state(engine: deepspeed.DeepSpeedEngine) -> dict:
    zero, inner, third = engine.optimizer, engine.optimizer.optimizer, engine.zero_optimization_stage() == 3
    if not third:  # DeepSpeed links the moments when only the first group has stepped; have it link all groups.
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()
    masters = zero.fp32_partitioned_groups_flat if third else zero.single_partition_of_fp32_groups
    flat_of = {name: i for i, shapes in enumerate(engine._get_zero_param_shapes()) for name in shapes}
    state = {}
    for name, param in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([param]) if third else contextlib.nullcontext():
            state[f"weight of {name}"] = param.detach().clone()
        if (i := flat_of.get(name)) is not None:
            state[f"working copy of {name}"] = state[f"weight of {name}"]
            state[f"weight of {name}"] = safe_get_full_fp32_param(param).clone()
            state |= {f"{key} of {name}": safe_get_full_optimizer_state(param, key).clone() for key in MOMENTS}
            group = inner.param_groups[zero.sub_group_to_group_id[i] if third else i]
            state |= {f"{key} of {name}": group[key] for key in SETTINGS}
            state[f"step of {name}"] = float(inner.state[masters[i]]["step"])
    return {**state, "engine's step": engine.global_steps, "engine's samples": engine.global_samples}


def engine(run: Run) -> None:
    """DeepSpeed by itself, with the scheduler in its care."""
    model = model_of(run)
    optimizer, scheduler = optimizer_of(run, model)
    job = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=ds_config(run))[0]
    if run.load:
        assert job.load_checkpoint(run.load)[0], "DeepSpeed found no checkpoint"
        run.states[job.global_steps] = zero_state(job)
    while job.global_steps < run.until:
        job.backward(job(**batch(job.global_steps)).loss)
        job.step()
        run.states[job.global_steps] = zero_state(job)
        if job.global_steps == run.save_at:
            job.save_checkpoint(run.save_path(run.save_at))


def fsdp2(run: Run, flat: bool = False) -> None:
    """FSDP2, with one DCP folder of {model, optimizer, lr_scheduler, step}."""
    model, mesh = model_of(run), init_device_mesh("cpu", (run.job.world,))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if run.model.bf16 else None, torch.float32)
    for module in [*model.model.layers, model]:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer, scheduler = optimizer_of(run, model)
    options, step = StateDictOptions(flatten_optimizer_state_dict=flat), 0

    def contents() -> dict:
        weights, moments = get_state_dict(model, optimizer, options=options)
        rest = {**weights, "train_state": {"step": step}} if flat else {"model": weights, "step": step}
        return {**rest, "optimizer": moments, "lr_scheduler": scheduler.state_dict()}

    if run.load:
        dcp.load(saved := contents(), checkpoint_id=run.load)
        weights, step = (
            ({n: saved[n] for n in model.state_dict()}, saved["train_state"]["step"])
            if flat
            else (saved["model"], saved["step"])
        )
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=saved["optimizer"], options=options)
        scheduler.load_state_dict(saved["lr_scheduler"])
        run.states[step] = torch_state(model, optimizer)
    while step < run.until:
        model(**batch(step)).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        run.states[step] = torch_state(model, optimizer)
        if step == run.save_at:
            dcp.save(contents(), checkpoint_id=run.save_path(step))


def flat_fsdp2(run: Run) -> None:
    """The same under torchtitan's keys: weights at the top, a flattened optimizer, and train_state.step."""
    fsdp2(run, flat=True)


def trainer(run: Run) -> None:
    """transformers' Trainer: one plain process, or under DeepSpeed or FSDP2."""
    model = model_of(run)  # After ZeRO 3's arguments, it would be built in partitions, with other random weights.
    sharding = {"fsdp": True, "fsdp_config": {"state_dict_type": run.job.fsdp}} if run.job.fsdp else {}
    arguments = TrainingArguments(
        str(run.folder),
        deepspeed=run.job.zero and ds_config(run),
        ddp_backend="gloo" if run.job.world > 1 else None,
        max_steps=HORIZON,
        per_device_train_batch_size=BATCH // run.job.world,
        learning_rate=run.adam["lr"],
        weight_decay=run.adam["weight_decay"],
        adam_beta1=run.adam["betas"][0],
        adam_beta2=run.adam["betas"][1],
        adam_epsilon=run.adam["eps"],
        warmup_steps=WARMUP,
        max_grad_norm=0.0,
        save_steps=run.save_at or HORIZON,
        train_sampling_strategy="sequential",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **sharding,
    )
    if run.job.zero:  # Without a GPU, accelerate takes a DeepSpeed job for a single process.
        rank = dist.get_rank()
        vars(arguments.distributed_state).update(
            num_processes=run.job.world, process_index=rank, local_process_index=rank
        )
    if run.job.fsdp:  # accelerate shards only what it takes for a job on GPUs.
        rank = dist.get_rank()
        vars(arguments.distributed_state).update(
            distributed_type=DistributedType.MULTI_GPU,
            num_processes=run.job.world,
            process_index=rank,
            local_process_index=rank,
        )

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if run.load:
                self.on_step_end(args, state, control)

        def on_step_end(self, args, state, control, **_):
            run.states[state.global_step] = (
                zero_state(job.model_wrapped) if run.job.zero else torch_state(job.model, job.optimizer)
            )
            control.should_save = state.global_step == run.save_at and not run.load
            control.should_training_stop = state.global_step >= run.until

    job = Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in ROWS], callbacks=[Watch()])
    job.train(resume_from_checkpoint=run.load and str(run.load))
