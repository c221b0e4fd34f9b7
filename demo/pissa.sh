#!/usr/bin/env bash
# PiSSA: LoRA that starts from each matrix's largest singular vectors.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/pissa.sh [more flags]
source "$(dirname "$0")/common.sh"

tune pissa --PISSA --lora_r 16 --lora_parts att,ffn,time,ln "$@"
