import logging
import shlex

import pytest

from rwkv_peft.cli.main import subcommand_parser
from rwkv_peft.cli.train import settings_from
from rwkv_peft.config.train import RATES, train_options, train_settings
from rwkv_peft.errors import UserError

FILES = {"load_model": "base.pth", "data_file": ("data.jsonl",)}


def typed(flags):
    parser, _ = subcommand_parser("train")
    words = shlex.split(f"--load_model base.pth --data_file data.jsonl {flags}")
    return settings_from(parser.parse_args(words))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"peft": "none", "state_tune": False, "long_context": False}),
        ("--lora --lora_parts=att,ffn", {"peft": "lora", "lora_parts": ("att", "ffn")}),
        ("--lora --PISSA --svd_niter 2", {"peft": "pissa", "svd_niter": 2}),
        ("--PISSA", {"peft": "pissa"}),
        ("--LISA", {"peft": "lisa"}),
        ("--peft bone", {"peft": "miss"}),
        ("--peft disha", {"peft": "miss"}),
        ("--peft state", {"peft": "none", "state_tune": True}),
        ("--peft state --lora", {"peft": "lora", "state_tune": True}),
        ("--train_type state", {"state_tune": True}),
        ("--train_type states --lora", {"peft": "lora", "state_tune": True}),
        ("--train_type none --state_tune", {"state_tune": True}),
        ("--train_type infctx --peft state", {"long_context": True, "state_tune": True}),
        ("--fla", {"op": "triton"}),
        ("--op fla --fla", {"op": "triton"}),
        ("--train_stage 3 --head_size 32", {"my_pile_stage": 3, "head_size_a": 32}),
        ("--enable_progress_bar False --merge 1", {"enable_progress_bar": False, "merge": True}),
        ("--my_exit_tokens 1.5e9", {"my_exit_tokens": 1_500_000_000}),
        ('--lora --train_parts ["time", "ln"]', {"train_parts": ("time", "ln")}),
        ("--lora --train_parts time emb", {"train_parts": ("time", "emb")}),
        ("--sft_field 'a, b' c", {"sft_field": ("a, b", "c")}),
        (
            """--peft lora --lora_config '{"lora_load":"","lora_r":4,"lora_alpha":6}'""",
            {"lora_load": "", "lora_r": 4, "lora_alpha": 6},
        ),
        (
            """--peft pissa --pissa_config '{"pissa_load":"a","pissa_init":"b","pissa_r":4}'""",
            {"lora_load": "a", "pissa_init": "b", "lora_r": 4},
        ),
        ("""--peft lisa --lisa_config '{"lisa_r":1,"lisa_k":7}'""", {"lisa_r": 1, "lisa_k": 7}),
        ("""--peft bone --bone_config '{"bone_load":"","bone_r":64}'""", {"lora_r": 64}),
        ("""--peft disha --disha_config '{"mode":"bone","load":"","r":64}'""", {"lora_r": 64}),
        ("""--peft miss --miss_config '{"load":"a"}'""", {"lora_load": "a"}),
        ("""--peft lora --peft_config '{"r":2,"lora_dropout":0}'""", {"lora_dropout": 0}),
        ("--PISSA --lora_load rwkv-0 --pissa_load a.pth", {"lora_load": "a.pth"}),
    ],
)
def test_a_spelling_sets_our_settings(flags, expected):
    flat = typed(flags).flat()
    assert {name: flat[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora --LISA", "--lora and --LISA name different methods"),
        ("--peft none --lora", "different methods"),
        ("--fla --op cuda", "--fla sets op to triton, but --op sets it to cuda"),
        ("""--lora --lora_r 8 --lora_config '{"lora_r":4}'""", "but --lora_r sets it to 8"),
        ("""--peft bone --bone_config '{"bone_mode":"bat"}'""", "mode bat is not supported"),
        ("--sft_field query,response", "Write query response"),
        ("--train_type state --train_type infctx", "--state_tune --long_context"),
        ("""--peft disha --disha_config '{"mode":"bat"}'""", "mode bat is not supported"),
        ("""--lora --lora_config '{"lora_rank":4}'""", "Did you mean lora_r?"),
        ("""--lora --lora_config '{"lora_r":0}'""", "lora_r: must be at least 1"),
        ("""--lora --lora_config '{"lora_r":true}'""", "not a whole number"),
        ("--lora --lora_config {lora_r:4}", "single quotes"),
        ("--lora --pissa_load a.pth", "Add --peft pissa"),
        ("--pre_ffn 1", "--pre_ffn 1 asks for"),
        ("--head_size_divisor 4", "--head_size_divisor 4 asks for"),
        ("--lora_rnak 4", "Did you mean --lora_r"),
        ("--lora-r 4", "Did you mean --lora_r?"),
        ("--pissa", "Did you mean --PISSA?"),
        ("--micro 4", "unknown flag --micro. Did you mean --micro_bsz?"),
        ("--quant nf8", "not one of"),
        ("--lora_parts att,fnn", "Did you mean ffn?"),
        ("--lr_init nan", "not a number"),
        ("--ctx_len 1.024", "not a whole number"),
        ("--lora maybe", "write 1 or 0"),
        ("--load_model 0", "There is no model to train"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UserError) as refusal:
        typed(flags)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--pre_ffn 0 --tiny_att_layer -999 --my_pile_shift -1", "--pre_ffn, --tiny_att_layer"),
        ("--fla --accelerator cpu", "--fla"),
        ("--chunk_ctx 64", "--chunk_ctx"),
        ("--ds_bucket_mb 2", "--ds_bucket_mb"),
        ("""--lora --lisa_config '{"lisa_r":1}'""", "--lisa_config"),
    ],
)
def test_one_line_names_what_has_no_effect(flags, named, caplog):
    with caplog.at_level(logging.INFO):
        typed(flags)
    (line,) = caplog.messages
    assert named in line and "no effect" in line.lower()


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ({"peft": "lora"}, {"LISA": True}, {"peft": "lisa"}),
        ({"PISSA": True}, {"lora": True}, {"peft": "lora"}),
        ({"peft": "lora"}, {"lora": False}, {"peft": "none"}),
        ({"peft": "state"}, {"peft": "lora"}, {"peft": "lora", "state_tune": False}),
        ({"peft": "state"}, {"state_tune": False}, {"state_tune": False}),
        ({"long_context": True}, {"train_type": "none"}, {"long_context": False}),
        ({"lora_config": '{"lora_r": 4}'}, {"lora": True}, {"lora_r": 4}),
        ({"lora": True, "lora_config": '{"lora_r": 4}'}, {"lora_r": 2}, {"lora_r": 2}),
        ({"op": "torch"}, {"fla": True}, {"op": "triton"}),
        ({"epoch_steps": 5}, {"epoch_steps": None}, {"epoch_steps": None}),
    ],
)
def test_the_later_layer_wins_in_any_spelling(earlier, later, expected):
    flat = train_settings(FILES, earlier, later).flat()
    assert {name: flat[name] for name in expected} == expected


def test_rates_and_batch_follow_the_method():
    assert typed("--lora").run.lr_init == RATES["lora"]
    assert typed("--peft state").run.lr_init == RATES["state"]
    # One rate serves both, and the states' own would wreck the adapter.
    assert typed("--lora --state_tune").run.lr_init == RATES["lora"]
    assert typed("--lr_init 3e-3").run.lr_final == 3e-4
    assert typed("--lr_final 1e-3").run.lr_init == 1e-3
    assert typed("--lr_init 1 --lr_final 0").run.lr_final == 0
    assert typed("--train_type infctx").run.micro_bsz == 1
    assert typed("--train_type infctx --micro_bsz 3").run.micro_bsz == 3


def test_no_two_groups_share_a_flag():
    names = [n for group in train_options().values() for option in group for n in option.names]
    assert len(names) == len(set(names))
