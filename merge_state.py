"""Merge a tuned state into its base model, with the original's arguments."""

import sys

from rwkv_peft.cli.merge import merge_state

if __name__ == "__main__":
    sys.exit(merge_state())
