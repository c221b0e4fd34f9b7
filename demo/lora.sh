#!/usr/bin/env bash
# LoRA: low-rank adapters on the time and channel mixes.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/lora.sh [more flags]
source "$(dirname "$0")/common.sh"

tune lora --lora --lora_r 16 --lora_alpha 32 --lora_parts att,ffn,time,ln "$@"
