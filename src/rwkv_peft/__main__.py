"""`python -m rwkv_peft` is `rwkv-peft`."""

import sys

from rwkv_peft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
