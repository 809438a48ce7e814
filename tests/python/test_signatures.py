"""`help()` names every keyword of every public call."""

import importlib
import inspect
import pydoc

import numpy as np
import pytest
import reslice
from reslice import _options


@pytest.mark.parametrize("module", ["reslice", "reslice.ray", "reslice.transformers"])
def test_no_call_hides_its_keywords(module):
    module = importlib.import_module(module)
    for name in module.__all__:
        value = getattr(module, name)
        function = vars(value).get("__init__") if isinstance(value, type) else value
        if inspect.isfunction(function):
            kinds = [it.kind for it in inspect.signature(function).parameters.values()]
            assert inspect.Parameter.VAR_KEYWORD not in kinds, name


def test_the_keywords_are_those_that_the_call_takes():
    parameters = inspect.signature(reslice.convert).parameters
    assert set(parameters) == {"src", "dst", *_options.Converting.__annotations__}
    assert (parameters["force"].default, parameters["dtype"].default) == (False, None)
    assert "world_size=None" in pydoc.render_doc(reslice.reshard)
    assert inspect.signature(reslice.load_into).parameters["strict"].default is True


def test_passing_each_default_changes_nothing(tmp_path):
    reslice.save({"w": np.ones(2)}, tmp_path / "a.safetensors")
    bound = inspect.signature(reslice.convert).bind(tmp_path / "a.safetensors", tmp_path / "b.pt")
    bound.apply_defaults()
    assert reslice.convert(*bound.args, **bound.kwargs)["complete"]
