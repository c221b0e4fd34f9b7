#!/usr/bin/env bash
# LISA: the weights themselves, a few randomly drawn layers at a time.
# Your own files: MODEL=base.pth DATA=chats.jsonl demo/lisa.sh [more flags]
source "$(dirname "$0")/common.sh"

tune lisa --LISA --lisa_r 1 --lisa_k 20 "$@"
