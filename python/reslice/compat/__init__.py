"""Stand-ins for the frameworks' own checkpoint helpers, under the same signatures.

There is a module for each: `zero`, `mindspore`, `veomni`, `wallx` and `colossalai`.
"""
