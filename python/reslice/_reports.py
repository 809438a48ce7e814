"""The results of the calls: dicts with the fields of the command line's `--json`."""

from typing import TypedDict


class FileReport(TypedDict):
    path: str
    bytes: int
    rank: int | None
    source_ranks: list[int]
    bytes_read: int


class Loss(TypedDict):
    """A part of the run that the output lacks."""

    kind: str
    names: list[str]
    message: str


class Averaged(TypedDict):
    """One source of an average."""

    path: str
    step: int | None
    weight: float


class Report(TypedDict):
    """What was written, or would be."""

    source: str | None
    source_format: str | None
    step: int | None
    base: str | None
    averaged: list[Averaged]
    destination: str | None
    format: str
    tensors: int
    files: list[FileReport]
    skipped: list[str]
    complete: bool
    bytes_read: int
    bytes_unchecked: int
    bytes_written: int
    job_flags: list[str]
    from_source: list[str]
    from_template: list[str]
    losses: list[Loss]
    warnings: list[str]


class TensorInfo(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    bytes: int
    role: str
    unreadable: str | None


class Tie(TypedDict):
    """A weight that has a second name."""

    name: str
    of: str


class OtherSave(TypedDict):
    tag: str
    step: int | None


class Inspection(TypedDict):
    """What the headers of a save say."""

    path: str
    format: str
    step: int | None
    world_size: int | None
    layout: str | None
    architecture: str | None
    model_type: str | None
    parameters: int | None
    parameters_by_dtype: dict[str, int]
    ties: list[Tie]
    trainer: str | None
    learning_rates: list[float]
    other_saves: list[OtherSave]
    bytes_by_role: dict[str, int]
    tensors: list[TensorInfo]
    ema: list[str]
    classes: list[str]
    code: list[str]
    problems: list[str]


class Latest(TypedDict):
    """The save to resume from."""

    path: str
    root: str
    tag: str
    step: int | None
    format: str
    warnings: list[str]


class SaveInfo(TypedDict):
    """One save of a run."""

    path: str
    tag: str
    step: int | None
    format: str | None
    bytes: int
    world_size: int | None
    complete: bool
    problems: list[str]
    tracked: bool


class PrunedSave(TypedDict):
    """What becomes of one save: its `fate` is keep, strip or delete."""

    path: str
    tag: str
    step: int | None
    fate: str
    reason: str
    bytes: int
    bytes_freed: int
    left: list[str]


class Pruned(TypedDict):
    """What `prune` did to a run, or would do."""

    root: str
    applied: bool
    saves: list[PrunedSave]
    bytes_freed: int
    warnings: list[str]


class Verification(TypedDict):
    """What reading all of a save has shown."""

    path: str
    format: str | None
    ok: bool
    tensors: int
    bytes: int
    checksums: int
    problems: list[str]
    warnings: list[str]


class Difference(TypedDict):
    name: str
    kind: str
    dtypes: list[str]
    shapes: list[list[int]]
    count: int
    max_abs: float | None
    at: list[int] | None
    relative_norm: float | None
    cosine: float | None


class Totals(TypedDict):
    """How two checkpoints differ as a whole."""

    tensors: int
    count: int
    elements: int
    norm: float | None
    relative_norm: float | None
    cosine: float | None


class Diff(TypedDict):
    """How two checkpoints differ."""

    a: str
    b: str
    equal: bool
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]
    totals: Totals
    warnings: list[str]


class Holder(TypedDict):
    rank: int | None
    file: str
    nan: int
    inf: int


class TensorStats(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    nan: int
    inf: int
    first_at: list[int] | None
    inf_on_purpose: bool
    all_zero: bool
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    holders: list[Holder]


class Search(TypedDict):
    """How `first_bad` came to its save."""

    step: int | None
    last_good: str | None
    last_good_step: int | None
    saves: int
    saves_read: int


class Stats(TypedDict):
    """The values of each tensor, in a few numbers."""

    path: str
    ok: bool
    tensors: list[TensorStats]
    search: Search | None
    warnings: list[str]
