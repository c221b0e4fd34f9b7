#!/usr/bin/env bash
# `make demo`: trains a tiny model on prose, teaches it to answer questions with LoRA, merges the
# adapter, and compares the model before and after. Nothing is downloaded.
unset MODEL DATA
source "$(dirname "$0")/common.sh"

step() { printf '\n==== %s\n' "$1"; }

# Held-out loss, and the answer to a question that the training chats never ask.
PROMPT=$'User: Where does the otter live?\n\nAssistant:'
examine() {
    printf 'Held-out '
    run rwkv-peft eval --load_model "$1" --data_file "$DEMO/data/held_out.jsonl"
    printf '\n%s' "$PROMPT"
    run rwkv-peft generate --load_model "$1" --temperature 0 --max_tokens 60 --prompt "$PROMPT"
}

step "1/4 Train a tiny RWKV-7 from scratch, on prose about animals"
train_tiny_model

step "2/4 Fine-tune it on chats, with LoRA"
run rwkv-peft train --load_model "$TINY" --data_file "$DEMO/data/chats.jsonl" \
    --validation_data_file "$DEMO/data/held_out.jsonl" --proj_dir "$OUT/tour" --overwrite \
    --lora --lora_r 16 --lora_parts att,ffn,time,ln \
    --micro_bsz 8 --epoch_steps 200 --val_check_interval 50 --lr_init 3e-3 --random_seed 1

step "3/4 Merge the adapter into the model"
run rwkv-peft merge --base_model "$TINY" --adapter "$OUT/tour/rwkv-0.pth" --output "$OUT/tour/merged.pth"

step "4/4 Compare"
before=$(examine "$TINY")
after=$(examine "$OUT/tour/merged.pth")
printf '\n---- Before\n%s\n\n---- After\n%s\n' "$before" "$after"
printf '\nThe curves are in %s. To ask the model about the panda, the frog or the owl:\n  source .venv/bin/activate\n' "$OUT/tour/loss.png"
printf '  rwkv-peft chat --load_model %s\n' "$OUT/tour/merged.pth"
