"""How the package behaves in its host process: imports, threads, signals and forks."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import reslice
from support import TAGS, run_python


def test_no_framework_is_imported_unasked():
    code = """
import sys, reslice, reslice.ray
from reslice.compat import colossalai, mindspore, veomni, wallx, zero
reslice.inspect(sys.argv[1])
assert "numpy" not in sys.modules
reslice.load(sys.argv[1])
print(sorted({"torch", "lightning", "pytorch_lightning", "mindspore", "ray"} & set(sys.modules)))
"""
    assert run_python(code, TAGS / "input") == "[]\n"


def test_other_threads_run_during_a_call(tmp_path):
    started, stop = threading.Event(), threading.Event()
    options = {"stop": stop, "on_event": lambda _: started.set(), "interval": 0.01}
    watcher = threading.Thread(target=reslice.watch, args=(TAGS / "input", tmp_path / "a.pt"), kwargs=options)
    watcher.start()
    try:
        assert started.wait(120)
        assert reslice.open(tmp_path / "a.pt").keys() == reslice.open(TAGS / "input").keys()
        assert watcher.is_alive()
    finally:
        stop.set()
        watcher.join()


def test_ctrl_c_stops_a_call_and_leaves_nothing(tmp_path):
    reslice.save({"w": np.zeros(16 << 20, np.float32)}, tmp_path / "a.pt", no_sync=True)
    seen = []

    def interrupt(done, total):
        seen.append(done < total)
        signal.raise_signal(signal.SIGINT)

    # Tiny blocks make it last.
    slow = {"dtype": "bf16", "block_size": 16, "threads": 1}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            reslice.convert(tmp_path / "a.pt", tmp_path / "b.pt", progress=interrupt, **slow)
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [True]
    assert [file.name for file in tmp_path.iterdir()] == ["a.pt"]


@pytest.mark.parametrize("through", ["module", "command"])
def test_a_signal_from_outside_ends_a_call_that_only_waits(tmp_path, through):
    code = """
import signal, sys, reslice
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    reslice.watch(*sys.argv[1:], on_event=lambda event: print("converted", flush=True))
except KeyboardInterrupt:
    pass
"""
    words = ["-c", code] if through == "module" else ["-m", "reslice", "watch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words, TAGS / "input", tmp_path / "a.pt"], **pipes) as process:
        try:
            assert "converted" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert (process.wait(120), "Traceback" in process.stderr.read()) == (0, False)
        finally:
            process.kill()


def test_a_checkpoint_is_read_after_a_fork():
    code = """
import os, signal, sys, reslice
lazy = reslice.open(sys.argv[1], block_size=16)["embed.weight"]
before = lazy[:]
if os.fork() == 0:
    signal.alarm(120)
    os._exit(int((lazy[:] != before).any() or (reslice.load(sys.argv[1])["embed.weight"] != before).any()))
print(os.wait()[1])
"""
    assert run_python(code, TAGS / "input") == "0\n"
