#!/usr/bin/env bash
# LoRA on a base that is held in 4 bits.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/quantized.sh [more flags]
source "$(dirname "$0")/common.sh"

tune quantized --lora --quant nf4 --lora_r 16 --lora_parts att,ffn,time,ln "$@"
