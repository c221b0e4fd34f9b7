#!/usr/bin/env bash
# Long context: samples of 2048 tokens in the memory of 256, with the exact gradient.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/long_context.sh [more flags]
source "$(dirname "$0")/common.sh"

tune long_context --lora --train_type infctx --ctx_len 2048 --chunk_ctx 256 --dataload get "$@"
