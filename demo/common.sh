# Shared by the demo scripts. It finds rwkv-peft and sets:
#   MODEL  the base model; by default a tiny one, trained on first use
#   DATA   the training data; by default the bundled chats
#   OUT    where results go
set -euo pipefail

DEMO=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ROOT=$(dirname "$DEMO")
DEMO=${DEMO#"$PWD"/}
command -v rwkv-peft >/dev/null || PATH="$ROOT/.venv/bin:$PATH"
command -v rwkv-peft >/dev/null || { echo "rwkv-peft is not installed. Run: make install" >&2; exit 2; }

# Runs on the bundled defaults replace each other. Runs on your own model or data never do.
if [ -z "${MODEL:-}${DATA:-}" ]; then
    OUT=${OUT:-out/demo} OVERWRITE=1
else
    OUT=${OUT:-out} OVERWRITE=0
fi
TINY=$OUT/tiny/rwkv-0.pth
MODEL=${MODEL:-$TINY}

# Shows a command, then runs it.
run() {
    printf '\n$' >&2
    for word; do
        case $word in
            *[!A-Za-z0-9_./,:=-]*) printf ' %s' "${word@Q}" >&2 ;;
            *) printf ' %s' "${word#"$PWD"/}" >&2 ;;
        esac
    done
    printf '\n' >&2
    "$@"
}

# The adapters of earlier runs belong to this very model, so it is trained only once.
train_tiny_model() {
    if [ -f "$TINY" ]; then
        echo "Using $TINY from an earlier run."
        return
    fi
    run rwkv-peft train --data_file "$DEMO/data/prose.jsonl" --proj_dir "$OUT/tiny" --overwrite \
        --my_testing x070 --n_layer 2 --n_embd 128 --tokenizer bytes \
        --ctx_len 64 --dataload get --epoch_steps 250 --lr_init 4e-3 --random_seed 1
}

# tune NAME FLAGS...: trains MODEL on DATA into $OUT/NAME, holding out a twentieth.
tune() {
    [ "$MODEL" != "$TINY" ] || train_tiny_model
    run rwkv-peft train --load_model "$MODEL" --data_file "${DATA:-$DEMO/data/chats.jsonl}" \
        --val_split 0.05 --proj_dir "$OUT/$1" --overwrite "$OVERWRITE" "${@:2}"
}
