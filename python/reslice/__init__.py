"""Find, inspect, merge, reshard and convert training checkpoints, without their frameworks.

Keywords are the command line's options, and results have the fields of its `--json`.
"""

from . import _signatures
from ._calls import (
    average,
    convert,
    diff,
    explain,
    inspect,
    latest,
    plan,
    plan_average,
    prune,
    reshard,
    saves,
    stats,
    verify,
    watch,
)
from ._checkpoint import Checkpoint, LazyTensor, StateDict, load, load_tree, open
from ._errors import (
    CheckpointError,
    DamagedError,
    Error,
    ExistsError,
    IncompleteError,
    MismatchError,
    NotFoundError,
    OptionError,
    StorageError,
    UnsupportedError,
)
from ._loading import Loaded, load_into
from ._native import __version__
from ._records import Global, Record
from ._reports import Diff, Inspection, Latest, Pruned, Report, SaveInfo, Stats, Verification
from ._saving import save

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "DamagedError",
    "Diff",
    "Error",
    "ExistsError",
    "Global",
    "IncompleteError",
    "Inspection",
    "Latest",
    "LazyTensor",
    "Loaded",
    "MismatchError",
    "NotFoundError",
    "OptionError",
    "Pruned",
    "Record",
    "Report",
    "SaveInfo",
    "StateDict",
    "Stats",
    "StorageError",
    "UnsupportedError",
    "Verification",
    "__version__",
    "average",
    "convert",
    "diff",
    "explain",
    "inspect",
    "latest",
    "load",
    "load_into",
    "load_tree",
    "open",
    "plan",
    "plan_average",
    "prune",
    "reshard",
    "save",
    "saves",
    "stats",
    "verify",
    "watch",
]

_signatures.spell_out_keywords(globals())
