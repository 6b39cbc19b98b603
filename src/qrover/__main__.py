"""The `qrover` program. It imports nothing slow before Ctrl-C can be caught."""

import gc
import sys


def console() -> int:
    try:
        gc.set_threshold(50_000)  # importing and compiling make many objects, and little garbage
        from qrover.cli.main import main

        return main()
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    finally:
        gc.freeze()  # or Python would look through them all once more as it exits


if __name__ == "__main__":
    sys.exit(console())
