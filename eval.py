"""The same as `diffpolicy eval`. See `python eval.py --help`."""

import sys

from diffpolicy.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
