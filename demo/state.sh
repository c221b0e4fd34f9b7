#!/usr/bin/env bash
# State tuning: only each layer's initial state.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/state.sh [more flags]
source "$(dirname "$0")/common.sh"

tune state --train_type state "$@"
