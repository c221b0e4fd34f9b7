"""Write a model, an adapter or a state for another program."""

import argparse

from rwkv_peft.cli.parser import add_settings, read_settings
from rwkv_peft.config.export import ExportSettings
from rwkv_peft.config.inference import SourceSettings
from rwkv_peft.config.method import AdapterSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for settings_class in (SourceSettings, AdapterSettings, ExportSettings):
        add_settings(parser, settings_class)


def run(args: argparse.Namespace) -> None:
    source, adapter = read_settings(args, SourceSettings), read_settings(args, AdapterSettings)
    settings = read_settings(args, ExportSettings)

    from rwkv_peft.inference.export import export

    export(settings, source, adapter)
