"""One job on many machines: its shares, as `part=(I, N)` makes them, run as Ray tasks.

Every worker needs reslice, and must see the source and the destination under the same paths.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from . import _calls, _native, _signatures
from ._errors import ExistsError, IncompleteError, MismatchError, NotFoundError, OptionError, StorageError
from ._options import Converting, Path, Progress, Resharding, calling, check, logger
from ._reports import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["convert", "reshard"]

_Verb = Literal["convert", "reshard"]
_PATH_OPTIONS = ("strategy", "to_strategy", "name_map", "rules", "like", "assets", "ds_config")
# A cluster that is scaled to zero adds workers only for tasks that wait, so it gets this many.
_PARTS_TO_SCALE_UP = 64


def convert(
    src: Path,
    dst: Path,
    *,
    parts: int | None = None,
    retries: int = 3,
    remote_args: Mapping[str, Any] | None = None,
    **options: Unpack[Converting],
) -> Report:
    """`reslice.convert` in `parts` Ray tasks; by default one for each CPU of the cluster, and no more than files.

    A cluster that has no workers yet gets up to 64. A task whose worker dies, or whose store fails, is started again up
    to `retries` times; one that is cancelled ends the job. `remote_args` go to `ray.remote`.
    """
    check(options, Converting)
    return _run("convert", src, dst, parts, retries, remote_args or {}, options)


def reshard(
    src: Path,
    dst: Path,
    *,
    parts: int | None = None,
    retries: int = 3,
    remote_args: Mapping[str, Any] | None = None,
    **options: Unpack[Resharding],
) -> Report:
    """`reslice.reshard` in Ray tasks, as `convert` runs them."""
    check(options, Resharding)
    return _run("reshard", src, dst, parts, retries, remote_args or {}, options)


def _run(
    verb: _Verb,
    src: Path,
    dst: Path,
    parts: int | None,
    retries: int,
    remote_args: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Report:
    import ray

    if given.get("part") is not None or (parts is not None and parts < 1):
        raise OptionError("give `parts`, a number from 1 up, and no `part`")
    src, dst, options = _absolute(src), _absolute(dst), _portable(given)
    progress = options.pop("progress", None)
    with calling(options) as call:
        prepared = json.loads(_native.prepare(call, verb, src, dst))
    plan: Report = prepared["plan"]
    if not ray.is_initialized():
        ray.init()
    # The head node may have one CPU of its own.
    cpus = int(ray.cluster_resources().get("CPU", 0))
    parts = min(parts or (cpus if cpus > 1 else _PARTS_TO_SCALE_UP), len(plan["files"]))
    # Ray's own retries would run a task unchanged, and it would refuse the files that it had finished.
    task = ray.remote(**{"num_cpus": 1, **remote_args, "max_retries": 0})(_share)
    shares = _Shares(task, (verb, src, dst), options | {"tag": prepared["tag"]}, parts, retries, plan, progress)
    shares.run(range(parts), is_again=False)
    if not shares.is_complete:
        # On a network file system, the last workers may not yet have seen each other's files.
        shares.run(range(1), is_again=True)
    if not shares.is_complete and options.get("rank") is None:
        raise IncompleteError(f"every task has ended, but no worker sees all files of {dst}; is it shared by them?")
    report = plan.copy()
    report["complete"], report["skipped"] = shares.is_complete, shares.skipped
    return report


def _share(verb: _Verb, src: str, dst: str, options: dict[str, Any]) -> Report:
    """What a worker runs."""
    return _calls.convert(src, dst, **options) if verb == "convert" else _calls.reshard(src, dst, **options)


class _Shares:
    """The tasks of one job."""

    def __init__(
        self,
        task: Any,
        job: tuple[_Verb, str, str],
        options: dict[str, Any],
        parts: int,
        retries: int,
        plan: Report,
        progress: Progress | None,
    ) -> None:
        self.task, self.job, self.options = task, job, options
        self.parts, self.retries, self.plan, self.progress = parts, retries, plan, progress
        self.is_complete = False
        self.skipped: list[str] = []
        self._pending = {file["path"]: file["bytes"] for file in plan["files"]}

    def run(self, indices: range, *, is_again: bool) -> None:
        import ray

        running = {self._start(index, is_again): (index, 0) for index in indices}
        try:
            while running:
                (ended,), _ = ray.wait(list(running))
                index, failures = running.pop(ended)
                try:
                    self._count(ray.get(ended), is_again=is_again or failures > 0)
                except ray.exceptions.RayError as error:
                    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
                    if failures >= self.retries or not _may_pass(cause):
                        raise cause from None
                    logger.warning("part %d/%d failed, and is started again: %s", index, self.parts, cause)
                    running[self._start(index, True)] = (index, failures + 1)
        finally:
            for reference in running:
                ray.cancel(reference)

    def _start(self, index: int, is_again: bool) -> Any:
        options = self.options | {"part": (index, self.parts)}
        if is_again:
            options["skip_existing"] = True
        return self.task.remote(*self.job, options)

    def _count(self, report: Report, *, is_again: bool) -> None:
        if (report["source"], report["step"]) != (self.plan["source"], self.plan["step"]):
            found = f"step {report['step']} of {report['source']}"
            raise MismatchError(f"a worker has read {found}, but the job is of step {self.plan['step']}")
        self.is_complete |= report["complete"]
        self.skipped += [] if is_again else report["skipped"]
        for path in [*report["skipped"], *(file["path"] for file in report["files"])]:
            self._pending.pop(path, None)
        total = self.plan["bytes_written"]
        done = total - sum(self._pending.values())
        logger.info("wrote %d of %d bytes to %s", done, total, self.plan["destination"])
        if self.progress is not None:
            self.progress(done, total)


def _may_pass(failure: BaseException) -> bool:
    """Whether a task that failed so is worth starting again: its worker was lost, or its store failed."""
    from ray import exceptions

    if isinstance(failure, exceptions.TaskCancelledError | exceptions.TaskUnschedulableError):
        return False
    return isinstance(failure, exceptions.RayError | StorageError) and not isinstance(
        failure, ExistsError | NotFoundError
    )


def _absolute(path: Path) -> str:
    """Workers have working directories of their own."""
    text = os.fspath(path)
    return text if "://" in text else os.path.join(os.getcwd(), text)


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    portable = dict(options)
    for name in _PATH_OPTIONS:
        value = options.get(name)
        # A name that is no file may be a preset.
        if isinstance(value, str | os.PathLike) and os.path.exists(value):
            portable[name] = _absolute(value)
    portable["source_files"] = {rank: _absolute(it) for rank, it in dict(options.get("source_files") or {}).items()}
    return portable


_signatures.spell_out_keywords(globals())
