#!/usr/bin/env bash
# Staged pre-training: write rwkv-init.pth, then train on the data once. Run again, it continues.
# Your own files: DATA=corpus.jsonl demo/pretrain.sh --n_layer 12 --n_embd 768 --ctx_len 512
# With MODEL=base.pth as well, it goes on training that model instead of a new one.
source "$(dirname "$0")/common.sh"

flags=(--data_file "${DATA:-$DEMO/data/prose.jsonl}" --proj_dir "$OUT/pretrain" --dataload get)
[ -n "${DATA:-}" ] || flags+=(--ctx_len 64)
if [ "$MODEL" != "$TINY" ]; then
    run rwkv-peft train "${flags[@]}" --my_pile_stage 3 --load_model "$MODEL" "$@"
    exit
fi

flags+=(--my_testing x070 --n_layer 2 --n_embd 128)
[ -n "${DATA:-}" ] || flags+=(--tokenizer bytes)
if [ "$OVERWRITE" = 1 ] || [ ! -f "$OUT/pretrain/rwkv-init.pth" ]; then
    run rwkv-peft train "${flags[@]}" --my_pile_stage 1 --overwrite "$OVERWRITE" "$@"
fi
run rwkv-peft train "${flags[@]}" --my_pile_stage 3 --load_model 0 "$@"
