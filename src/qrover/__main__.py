import sys

from qrover.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
