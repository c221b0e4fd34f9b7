#!/usr/bin/env bash
# MiSS, also called Bone and DiSHA: one small matrix for each linear layer.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/miss.sh [more flags]
source "$(dirname "$0")/common.sh"

tune miss --peft miss --lora_r 16 --lora_parts att,ffn,time,ln "$@"
