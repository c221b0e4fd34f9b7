#!/usr/bin/env bash
# Folds the adapter of demo/pissa.sh into its base.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/merge_pissa.sh
source "$(dirname "$0")/common.sh"

[ -f "$OUT/pissa/rwkv-0.pth" ] || "$DEMO/pissa.sh"
run python "$ROOT/merge_pissa.py" "$MODEL" "$OUT/pissa/init_lora.pth" "$OUT/pissa/rwkv-0.pth" \
    "$OUT/pissa/merged.pth"
