"""Stand-ins for MindSpore's converters. Only loading into a net imports MindSpore.

The arguments that count processes are accepted and have no effect: one process uses a thread for each core.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _calls, _checkpoint, _native
from .._errors import OptionError
from .._options import Call, Path, calling, logger
from ._common import is_file, is_folder, list_folder, overwrite, read_file

__all__ = [
    "_load_parallel_checkpoint",
    "_transform_safetensors",
    "ckpt_to_safetensors",
    "load_file_by_param_name",
    "load_parallel_checkpoint",
    "rank_list_for_transform",
    "safetensors_to_ckpt",
    "transform_safetensors",
    "transform_safetensors_by_rank",
    "transform_safetensors_by_stage",
    "unified_safetensors",
]

_FORMATS = {"safetensors": "safetensors", "ckpt": "mindspore"}
# MindSpore's size for a part of a unified folder.
_PART_BYTES = 3 << 30


def ckpt_to_safetensors(
    file_path: Path,
    save_path: Path | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """Convert a `.ckpt`, or each one in a folder's rank folders, into the folder `save_path` or else beside it."""
    _convert_each(file_path, save_path, name_map, file_name_regex, ".ckpt", "safetensors")


def safetensors_to_ckpt(
    file_path: Path,
    save_path: Path | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """The reverse of `ckpt_to_safetensors`."""
    _convert_each(file_path, save_path, name_map, file_name_regex, ".safetensors", "mindspore")


def _convert_each(
    src: Path, dst: Path | None, name_map: Mapping[str, str] | None, pattern: str | None, extension: str, to: str
) -> None:
    if is_file(src):
        names = [os.fspath(src)]
    elif is_folder(src):
        ranks = [os.path.join(src, name) for name in list_folder(src) if name.startswith("rank")]
        names = [name for folder in list(filter(is_folder, ranks)) or [os.fspath(src)] for name in list_folder(folder)]
    else:
        raise OptionError(f"{os.fspath(src)} does not exist")
    # The pattern is Python's, which can say more than `match`.
    chosen = {os.path.basename(name) for name in names if name.endswith(extension) and re.search(pattern or "", name)}
    if not chosen:
        raise OptionError(f"{os.fspath(src)} has no {extension} file" + (f" that matches {pattern}" if pattern else ""))
    match = f"^(?:{'|'.join(map(re.escape, sorted(chosen)))})$"
    _calls.convert(src, dst or None, to=to, per_file=True, match=match, name_map=name_map or None, force=True)


def transform_safetensors(
    src_safetensors_dir: Path,
    dst_safetensors_dir: Path,
    ckpt_prefix: str,
    src_strategy_file: Path | None = None,
    dst_strategy_file: Path | None = None,
    process_num: int = 1,
    output_format: str = "safetensors",
) -> None:
    """Write `rank_N/{ckpt_prefix}N.{output_format}` for each rank of the destination's strategy."""
    options = _between(src_strategy_file, dst_strategy_file) | {"to": _format(output_format)}
    overwrite("resharded", src_safetensors_dir, dst_safetensors_dir, name=ckpt_prefix + "{rank}", **options)


# MindSpore's own name for it.
_transform_safetensors = transform_safetensors


def transform_safetensors_by_stage(
    src_safetensors_dir: Path,
    dst_safetensors_dir: Path,
    ckpt_prefix: str,
    src_strategy_file: Path,
    dst_strategy_file: Path | None = None,
) -> None:
    """Write `rank_N/{ckpt_prefix}N_partS.safetensors`, with the tensors of the source strategy's stage S."""
    options = _between(src_strategy_file, dst_strategy_file) | {"name": ckpt_prefix + "{rank}"}
    for stage in _native.strategy_stages(Call(), src_strategy_file):
        overwrite("resharded", src_safetensors_dir, dst_safetensors_dir, stage=stage, **options)


def transform_safetensors_by_rank(
    rank_id: int,
    safetensor_files_map: Mapping[int, Path],
    save_safetensor_file_name: Path,
    src_strategy_file: Path | None = None,
    dst_strategy_file: Path | None = None,
) -> None:
    """Write the file of one destination rank, from the source ranks' files in the map."""
    if not os.fspath(save_safetensor_file_name).endswith(".safetensors"):
        raise OptionError("save_safetensor_file_name must end in .safetensors")
    if not safetensor_files_map:
        raise OptionError("safetensor_files_map is empty; rank_list_for_transform says which ranks it needs")
    options = _between(src_strategy_file, dst_strategy_file) | {"rank": rank_id, "source_files": safetensor_files_map}
    overwrite("of one rank", safetensor_files_map[min(safetensor_files_map)], save_safetensor_file_name, **options)


def rank_list_for_transform(
    rank_id: int, src_strategy_file: Path | None = None, dst_strategy_file: Path | None = None
) -> list[int]:
    """The fewest source ranks whose files make the destination's `rank_id`, highest first."""
    if src_strategy_file is None:
        return [0]
    with calling(_between(src_strategy_file, dst_strategy_file)) as call:
        return _native.rank_list_for_transform(call, rank_id)[::-1]


def unified_safetensors(
    src_dir: Path,
    src_strategy_file: Path | None,
    dst_dir: Path,
    merge_with_redundancy: bool = True,
    file_suffix: str | None = None,
    max_process_num: int = 64,
    choice_func: Callable[[str], bool | str] | None = None,
    split_dst_file: tuple[int, ...] = (),
) -> None:
    """Merge rank folders into a unified folder. A de-duplicated save is found out, whatever the flag says.

    `choice_func` gets the name of each tensor that the strategy lists, and returns True to keep it, False to leave it
    out, or a new name. `split_dst_file=(I, N)` writes the Ith of N shares of the parts, counted from 1; the first share
    has the map and `hyper_param.safetensors`.
    """
    options: dict[str, Any] = {"strategy": src_strategy_file or None, "suffix": file_suffix}
    if split_dst_file and not (len(split_dst_file) == 2 and 1 <= split_dst_file[0] <= split_dst_file[1]):
        raise OptionError(f"split_dst_file must be (I, N) with I from 1 to N, but is {split_dst_file}")
    choices = {} if choice_func is None else _choices(choice_func, src_dir, options)
    if split_dst_file:
        options["part"] = (split_dst_file[0] - 1, split_dst_file[1])
    with calling(options | {"max_shard_size": _PART_BYTES}) as call:
        _calls.written(_native.unify(call, src_dir, dst_dir, choices))


def _choices(choice_func: Callable[[str], bool | str], src: Path, options: Mapping[str, Any]) -> dict[str, str | None]:
    """The new name of each tensor that gets one, and None for each that is left out."""
    names = list(_checkpoint.open(src, state="all", **options))
    listed = set(_native.strategy_names(Call(), options["strategy"]) if options["strategy"] else names)
    choices: dict[str, str | None] = {}
    for name in names:
        if name in listed and not name.startswith("accu_grads"):
            choice = choice_func(name)
            if not isinstance(choice, bool | str):
                raise OptionError(f"choice_func must return a bool or a str, but gave {choice!r} for {name}")
            if choice is not True:
                choices[name] = None if choice is False else choice
    return choices


def load_file_by_param_name(filename: Path, parme_name_list: Iterable[str]) -> dict[str, Any]:
    """Read only these tensors of one file, as numpy arrays."""
    return read_file(filename, "numpy", parme_name_list)


def load_parallel_checkpoint(
    total_safetensors_dir: Path,
    dst_strategy_file: Path | None,
    net: Any = None,
    dst_safetensors_dir: Path | None = None,
    rank_id: int | None = None,
    output_format: str = "safetensors",
    name_map: Mapping[str, str] | None = None,
    return_param_dict: bool = False,
) -> Any:
    """Load a rank's slices of a unified folder into `net`, and return what `load_param_into_net` does.

    With `return_param_dict`, return the slices and leave the net alone. Without a net, write
    `rank_N/net.{output_format}` for `rank_id`, or else for every rank. `name_map` leads from the net's names to the
    folder's.
    """
    to_net = {saved: name for name, saved in name_map.items()} if name_map else None
    if net is None:
        if dst_safetensors_dir is None:
            raise OptionError("give a net to load into, or a dst_safetensors_dir to write to")
        options = _between(None, dst_strategy_file) | {"to": _format(output_format), "name": "net", "rank": rank_id}
        overwrite("resharded", total_safetensors_dir, dst_safetensors_dir, name_map=to_net, **options)
        return None
    import mindspore

    rank = None if dst_strategy_file is None else _own_rank() if rank_id is None else rank_id
    state = _checkpoint.load(
        total_safetensors_dir,
        framework="mindspore",
        state="all",
        name_map=to_net,
        to_strategy=dst_strategy_file,
        rank=rank,
    )
    return state if return_param_dict else mindspore.load_param_into_net(net, state)


def _load_parallel_checkpoint(file_info: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`load_parallel_checkpoint` under MindSpore's own name. 2.10 passes the arguments as one tuple."""
    if isinstance(file_info, tuple | list):
        return load_parallel_checkpoint(*file_info, *args, **kwargs)
    return load_parallel_checkpoint(*(() if file_info is None else (file_info,)), *args, **kwargs)


def _format(output_format: str) -> str:
    if output_format not in _FORMATS:
        raise OptionError(f"output_format must be 'safetensors' or 'ckpt', but is {output_format!r}")
    return _FORMATS[output_format]


def _own_rank() -> int:
    from mindspore.communication import get_rank

    try:
        return int(get_rank())
    except RuntimeError:
        logger.warning("no rank_id was given and MindSpore's communication is not initialised; taking rank 0")
        return 0


def _between(src_strategy_file: Path | None, dst_strategy_file: Path | None) -> dict[str, Any]:
    return {"strategy": src_strategy_file or None, "to_strategy": dst_strategy_file or None, "to": "safetensors"}
