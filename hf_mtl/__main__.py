"""`python -m hf_mtl`, the same program as `hf-mtl`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
