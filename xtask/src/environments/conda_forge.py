"""Installs packages of conda-forge with rattler, conda's client library, so that no conda program is needed.

Usage: conda_forge.py create FOLDER SPEC...    an environment of these packages and their dependencies
       conda_forge.py unpack FOLDER SPEC       the files of one package alone
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract

CHANNELS = ["conda-forge"]


async def create(folder: Path, *specs: str) -> None:
    records = await rattler.solve(CHANNELS, specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)

    # rattler writes no bytecode. Under PYTHONDONTWRITEBYTECODE, each `import torch` would compile it again.
    python = folder / "bin/python"
    if python.exists():
        # Its status is ignored, since packages hold examples that are not valid Python.
        subprocess.run([python, "-W", "ignore", "-m", "compileall", "-qq", folder / "lib"], check=False)


async def unpack(folder: Path, spec: str) -> None:
    found = await rattler.Gateway().query(CHANNELS, [rattler.Subdir.current(), "noarch"], [spec], recursive=False)
    newest = max((record for records in found for record in records), key=lambda record: record.version)
    await download_and_extract(rattler.Client(), newest.url, folder, newest.sha256)


if __name__ == "__main__":
    verb, folder, *specs = sys.argv[1:]
    asyncio.run({"create": create, "unpack": unpack}[verb](Path(folder), *specs))
