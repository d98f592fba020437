"""The same as `diffpolicy train`. See `python train.py --help`."""

import sys

from diffpolicy.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
