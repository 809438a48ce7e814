"""Shows in `help()` the keywords that a call takes as `**options: Unpack[...]`."""

import inspect
import re
from collections.abc import Mapping
from typing import Any


def spell_out_keywords(module: Mapping[str, Any]) -> None:
    """Give each call in a module's `__all__` a signature with every keyword of its TypedDict."""
    for name in module["__all__"]:
        value = module[name]
        function = vars(value).get("__init__") if isinstance(value, type) else value
        if inspect.isfunction(function):
            _spell_out(function)


def _spell_out(function: Any) -> None:
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    # Annotations are text here, since `Unpack` is imported only for type checkers.
    unpacked = re.fullmatch(r"Unpack\[(\w+)\]", str(parameters[-1].annotation)) if parameters else None
    if unpacked is None:
        return
    parameters.pop()
    named = {parameter.name for parameter in parameters}
    for name, kind in sorted(function.__globals__[unpacked[1]].__annotations__.items()):
        if name not in named:
            default = False if kind is bool else None
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = signature.replace(parameters=parameters)
