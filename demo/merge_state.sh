#!/usr/bin/env bash
# Adds the states of demo/state.sh to their base.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/merge_state.sh
source "$(dirname "$0")/common.sh"

[ -f "$OUT/state/rwkv-0.pth" ] || "$DEMO/state.sh"
run python "$ROOT/merge_state.py" --base_model "$MODEL" --state_checkpoint "$OUT/state/rwkv-0.pth" \
    --output "$OUT/state/merged.pth"
