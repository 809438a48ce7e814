"""The calls that are also commands."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from . import _native
from ._options import (
    Averaging,
    Comparing,
    Converting,
    Finding,
    Measuring,
    Path,
    Pruning,
    Reading,
    Resharding,
    Resuming,
    Watching,
    calling,
    logger,
)
from ._reports import Diff, Inspection, Latest, Pruned, Report, SaveInfo, Stats, Verification

if TYPE_CHECKING:
    from threading import Event

    from typing_extensions import Unpack


def convert(src: Path, dst: Path | None = None, **options: Unpack[Converting]) -> Report:
    """Write the whole tensors of `src` in another format: `to`, or else the one that the name of `dst` implies."""
    with calling(options, Converting) as call:
        return written(_native.convert(call, src, dst))


def reshard(src: Path, dst: Path, **options: Unpack[Resharding]) -> Report:
    """Write the files of `src` for another layout, with all that its job needs to resume."""
    with calling(options, Resharding) as call:
        return written(_native.reshard(call, src, dst))


def plan(src: Path, dst: Path | None = None, **options: Unpack[Resharding]) -> Report:
    """Say what `reshard` would write if the options name a layout, and else what `convert` would."""
    with calling(options, Resharding) as call:
        return cast(Report, json.loads(_native.plan(call, src, dst)))


def average(sources: Path | Iterable[Path], dst: Path, **options: Unpack[Averaging]) -> Report:
    """Write the mean of the weights of `sources`, by `weights`; or with `last`, that of one run's newest saves."""
    with calling(options, Averaging) as call:
        return written(_native.average(call, _paths(sources), dst))


def plan_average(sources: Path | Iterable[Path], dst: Path | None = None, **options: Unpack[Averaging]) -> Report:
    """Say what `average` would write."""
    with calling(options, Averaging) as call:
        return cast(Report, json.loads(_native.plan_average(call, _paths(sources), dst)))


def _paths(sources: Path | Iterable[Path]) -> list[Path]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def explain(src: Path, name: str, /, **options: Unpack[Reading]) -> list[str]:
    """Say how the tensor `name` comes from stored bytes: a line for each operator."""
    with calling(options, Reading) as call:
        return _native.explain(call, src, name)


def inspect(src: Path, **options: Unpack[Reading]) -> Inspection:
    """Say what `src` holds, from headers alone."""
    with calling(options, Reading) as call:
        return cast(Inspection, json.loads(_native.inspect(call, src)))


def latest(root: Path, **options: Unpack[Finding]) -> Latest | None:
    """Find the save to resume from.

    None means a fresh run: `root` is absent or has no saves. Saves that are all damaged raise IncompleteError.
    With `finite=True`, a save whose weights hold a NaN or an infinity counts as damaged.
    """
    with calling(options, Finding) as call:
        return cast(Latest | None, json.loads(_native.latest(call, root)))


def saves(root: Path, **options: Unpack[Resuming]) -> list[SaveInfo]:
    """List every save under `root`, newest first, with what is wrong with it."""
    with calling(options, Resuming) as call:
        return cast(list[SaveInfo], json.loads(_native.saves(call, root)))


def prune(root: Path, **options: Unpack[Pruning]) -> Pruned:
    """Say which saves under `root` are older than the `keep_last` newest complete ones, and with `yes` delete them.

    With `strip_optimizer` they keep their weights. A save that a tracker names or that may be in writing always stays.
    """
    with calling(options, Pruning) as call:
        return cast(Pruned, json.loads(_native.prune(call, root)))


def verify(src: Path, **options: Unpack[Reading]) -> Verification:
    """Read all of `src`. Damage is no exception: see the result's `ok` and `problems`."""
    with calling(options, Reading) as call:
        return cast(Verification, json.loads(_native.verify(call, src)))


def diff(a: Path, b: Path, **options: Unpack[Comparing]) -> Diff:
    """Compare two checkpoints, of any formats and world sizes."""
    with calling(options, Comparing) as call:
        return cast(Diff, json.loads(_native.diff(call, a, b)))


def stats(src: Path, **options: Unpack[Measuring]) -> Stats:
    """Count each tensor's NaN and Inf, and take its minimum, maximum, mean and norm.

    With `first_bad=True`, `src` is a run, and the result is that of its first save with a NaN or an infinity.
    """
    with calling(options, Measuring) as call:
        return cast(Stats, json.loads(_native.stats(call, src)))


def watch(
    root: Path,
    dst: Path,
    *,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    stop: Event | None = None,
    **options: Unpack[Watching],
) -> list[Report]:
    """Convert each save under `root` once it is complete, until `stop` is set or, with `once`, for one round.

    `dst` is fixed or holds `{step}`. A conversion that fails is logged, and watching goes on. `on_event` gets each
    line that `reslice watch --json` would print. Returns the reports of the conversions.
    """
    reports = []

    def tell(line: str) -> None:
        event = json.loads(line)
        if event["event"] == "converted":
            reports.append(written(line))
        else:
            logger.error("cannot convert %s: %s", event["source"], event["error"])
        if on_event is not None:
            on_event(event)

    with calling(options, Watching) as call:
        _native.watch(call._replace(tell=tell, should_stop=None if stop is None else stop.is_set), root, dst)
    return reports


def written(text: str) -> Report:
    """The report of a call that wrote something, which is also logged."""
    report = cast(Report, json.loads(text))
    logger.info("wrote %d bytes to %s", report["bytes_written"], report["destination"])
    return report
