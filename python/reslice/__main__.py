"""The `reslice` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command has its own handler, after which Python's would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["reslice", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
