"""The flags that eval, generate and chat share."""

import argparse
from dataclasses import replace

from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.hardware import HardwareSettings
from rwkv_peft.config.inference import SamplingSettings, SourceSettings, with_line_breaks
from rwkv_peft.config.method import AdapterSettings


def add_model_flags(parser: argparse.ArgumentParser, *hardware: str) -> None:
    add_settings(parser, SourceSettings)
    add_settings(parser, AdapterSettings)
    add_settings(parser, HardwareSettings, only=("accelerator", "precision", "op", *hardware))


def read_model_flags(
    args: argparse.Namespace,
) -> tuple[SourceSettings, AdapterSettings, HardwareSettings]:
    return (
        read_settings(args, SourceSettings),
        read_settings(args, AdapterSettings),
        read_settings(args, HardwareSettings),
    )


def read_sampling(args: argparse.Namespace) -> SamplingSettings:
    typed = read_settings(args, SamplingSettings)
    return replace(typed, stop=tuple(map(with_line_breaks, typed.stop)))
