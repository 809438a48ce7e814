"""The keywords that each call takes, and how they reach the native module."""

import json
import logging
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, TypedDict

logger = logging.getLogger("reslice")

Path = str | os.PathLike[str]
Patterns = str | Sequence[str]
Fault = Literal["damaged", "missing", "overflow", "code"]
Progress = Callable[[int, int], object]

_REPEATABLE = ("allow", "include", "exclude", "rename", "keep_dtype", "require", "wrap")


class Running(TypedDict, total=False):
    allow: Fault | Sequence[Fault] | None
    threads: int | None
    reads: int | None
    block_size: int | str | None
    no_mmap: bool
    progress: Progress | None


class Choosing(Running, total=False):
    step: int | None
    tag: str | None
    suffix: str | None
    only_tracked: bool
    strategy: Path | None
    source_files: Mapping[int, Path] | None


class Resuming(Choosing, total=False):
    rank: int | None
    require: Patterns | None
    trust_tracker: bool


class Finding(Resuming, total=False):
    finite: bool
    exclude: Patterns | None
    rules: Path | None


class Naming(Choosing, total=False):
    ema: bool
    include: Patterns | None
    exclude: Patterns | None
    exclude_frozen: bool
    merge_lora: bool
    base: Path | None
    strip_prefix: str | None
    rename: Patterns | None
    name_map: Path | Mapping[str, str] | None
    rules: Path | None
    keep_names: bool
    vocab_size: int | None
    assets: Path | None


class Pruning(Running, total=False):
    keep_last: int
    keep_every: int | None
    keep_best: str | None
    strip_optimizer: bool
    yes: bool
    require: Patterns | None
    suffix: str | None
    strategy: Path | None


class Editing(Naming, total=False):
    state: Literal["model", "optimizer", "all"] | None
    strict: bool
    dtype: Any
    keep_dtype: Patterns | None


class Opening(Editing, total=False):
    like: Path | Mapping[str, Any] | None
    to: str | None
    to_strategy: Path | None
    rank: int | None
    stage: int | None


class Reading(Editing, total=False):
    like: Path | None


class Measuring(Reading, total=False):
    first_bad: bool


class Comparing(Reading, total=False):
    top: int | None
    to: str | None
    atol: float | None
    rtol: float | None
    step_b: int | None
    strategy_b: Path | None


class Saving(Running, total=False):
    to: str | None
    max_shard_size: int | str | None
    assets: Path | None
    force: bool
    no_sync: bool


class Writing(Reading, total=False):
    to: str | None
    max_shard_size: int | str | None
    name: str | None
    wrap: Patterns | None
    force: bool
    no_sync: bool


class Watching(Writing, total=False):
    once: bool
    every: int | None
    interval: float | None


class Averaging(Writing, total=False):
    last: int | None
    weights: Sequence[float] | None
    skip_existing: bool
    part: str | tuple[int, int] | None


class Converting(Writing, total=False):
    per_file: bool
    match: str | None
    skip_existing: bool
    rank: int | None
    stage: int | None
    part: str | tuple[int, int] | None


class Resharding(Converting, total=False):
    to_strategy: Path | None
    world_size: int | None
    zero_stage: int | None
    ds_config: Path | None
    tp: int | None
    pp: int | None
    ep: int | None
    expert_tensor_parallel_size: int | None
    num_layers_per_virtual_pipeline_stage: int | None
    num_virtual_stages_per_pipeline_rank: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    account_for_embedding_in_pipeline_split: bool
    account_for_loss_in_pipeline_split: bool
    pipeline_model_parallel_layout: str | None
    moe_grouped_gemm: bool | None


class Call(NamedTuple):
    """What the native module is given for one call. It uses these only on the caller's thread."""

    options: str = "{}"
    warn: Callable[[str], object] = logger.warning
    progress: Progress | None = None
    tell: Callable[[str], object] | None = None
    should_stop: Callable[[], bool] | None = None


def check(options: Mapping[str, Any], allowed: type) -> None:
    """Refuse a keyword that the call has no use for."""
    for name in options:
        if name not in allowed.__annotations__:
            import difflib

            near = difflib.get_close_matches(name, allowed.__annotations__, 1)
            raise TypeError(f"unexpected keyword argument {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


@contextmanager
def calling(options: Mapping[str, Any], allowed: type | None = None) -> Iterator[Call]:
    """A call with these options. None stands for an option's default."""
    if allowed is not None:
        check(options, allowed)
    given = {name: _as_option(name, value) for name, value in options.items() if value is not None}
    progress = given.pop("progress", None)
    with ExitStack() as stack:
        if isinstance(given.get("name_map"), Mapping):
            import tempfile

            file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="name_map-", suffix=".json"))
            json.dump(dict(given["name_map"]), file)
            file.flush()
            given["name_map"] = file.name
        yield Call(json.dumps(given, default=_as_json), progress=progress)


def _as_option(name: str, value: Any) -> Any:
    if name in _REPEATABLE and isinstance(value, str):
        return [value]
    if name == "source_files" and isinstance(value, Mapping):
        return list(value.items())
    if name == "part" and isinstance(value, tuple):
        return "/".join(map(str, value))
    if name == "weights":
        return [float(weight) for weight in value]
    if name == "dtype":
        # numpy.float16 is a class, and the dtypes of numpy and torch print their names.
        return value.__name__ if isinstance(value, type) else str(value)
    return value


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "__index__"):
        return operator.index(value)
    raise TypeError(f"no option takes a {type(value).__name__}")
