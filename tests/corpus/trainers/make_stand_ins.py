"""Empty stand-ins for the packages that the trainers import, but that their checkpoint code never calls."""

import importlib.abc
import importlib.machinery
import sys
import types


class Anything(type):
    """A class that has every attribute, so that it can be subclassed, called and used as a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything(name)


def anything(name):
    members = {
        "__init__": lambda self, *args, **kwargs: None,
        "__call__": lambda self, *args, **kwargs: args[0] if args else self,
        "__getattr__": lambda self, name: getattr(type(self), name),
        "__class_getitem__": classmethod(lambda cls, item: cls),
    }
    return Anything(name, (), members)


class Module(types.ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, anything(name))
        return getattr(self, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        if any(name == package or name.startswith(package + ".") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in(packages):
    """From now on, each of these packages imports as an empty stand-in. Spaces separate their names."""
    sys.meta_path.insert(0, Finder(packages.split()))
