#!/usr/bin/env bash
# Folds the adapter of demo/lora.sh into its base.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/merge_lora.sh
source "$(dirname "$0")/common.sh"

[ -f "$OUT/lora/rwkv-0.pth" ] || "$DEMO/lora.sh"
run python "$ROOT/merge_lora.py" "$MODEL" "$OUT/lora/rwkv-0.pth" "$OUT/lora/merged.pth"
