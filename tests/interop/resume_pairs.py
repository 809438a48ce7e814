"""Which job hands its run to which. Every kind of job is a source and a target at least once."""

FROZEN = "model.layers.0.self_attn.k_proj.weight"


def zero(stage, world, **more):
    return {"train": "engine", "world": world, "zero": {"stage": stage, "sub_group_size": 300}, **more}


def dcp(world, **more):
    return {"train": "fsdp2", "world": world, **more}


def flat_dcp(world, **more):
    return {"train": "flat_fsdp2", "world": world, **more}


def trainer(world=1, **more):
    return {"train": "trainer", "world": world, **more}


def pair(source, target, **model):
    return {"source": source, "target": target, "model": model}


ZERO_2, ZERO_3 = trainer(2, zero={"stage": 2}), trainer(2, zero={"stage": 3})
SHARDED, FULL = trainer(2, fsdp="SHARDED_STATE_DICT"), trainer(2, fsdp="FULL_STATE_DICT")

PAIRS = {
    "zero-to-dcp": pair(zero(3, 3), dcp(2, norms_first=True), bf16=True, tied=True, norm_rate=0.25),
    "dcp-to-zero": pair(dcp(2), zero(2, 3, norms_first=True), bf16=True, tied=True, frozen=FROZEN, norm_rate=0.25),
    "zero-to-flat-dcp": pair(zero(1, 2), flat_dcp(2, norms_first=True), frozen=FROZEN, norm_rate=0.25),
    "flat-dcp-to-zero": pair(flat_dcp(2, norms_first=True), zero(3, 2), frozen=FROZEN, tied=True, norm_rate=0.25),
    "trainer-to-dcp": pair(trainer(), dcp(2, norms_first=True), frozen=FROZEN),
    "flat-dcp-to-trainer": pair(flat_dcp(2), trainer(), tied=True),
    "trainer-to-trainer-zero": pair(trainer(), ZERO_3, tied=True),
    "trainer-zero-to-trainer": pair(ZERO_2, trainer(), tied=True, frozen=FROZEN),
    "trainer-zero-to-trainer-fsdp": pair(ZERO_3, SHARDED),
    "trainer-zero-to-trainer-fsdp-full": pair(ZERO_2, FULL, tied=True),
    "trainer-fsdp-to-trainer-zero": pair(SHARDED, ZERO_2, tied=True),
    "trainer-fsdp-full-to-trainer": pair(FULL, trainer()),
    "lora-trainer-zero-to-trainer": pair(ZERO_3, trainer(), lora=True),
    "lora-trainer-to-trainer-zero": pair(trainer(), ZERO_2, lora=True),
    "experts-trainer-to-dcp": pair(trainer(), dcp(2), has_experts=True),
    "experts-trainer-zero-to-trainer-fsdp-full": pair(ZERO_2, FULL, has_experts=True),
    "experts-trainer-zero-to-trainer": pair(ZERO_2, trainer(), has_experts=True),
}
