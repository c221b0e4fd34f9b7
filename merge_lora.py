"""Merge a LoRA adapter into its base model, with the original's arguments."""

import sys

from rwkv_peft.cli.merge import merge_lora

if __name__ == "__main__":
    sys.exit(merge_lora())
