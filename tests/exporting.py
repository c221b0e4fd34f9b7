"""Short ways to run `rwkv-peft export`, and tokenizers to export."""

import tokenizers

from rwkv_peft.cli.main import main

TEXT = "User: Don't  panic, 2024!\n\nAssistant: 你好。\n\n\tC:\\new 'é' \"🙂\" [a-z]+ x\r\nend"


def export(base, output, *flags, status=0):
    words = ["export", "--load_model", base, "--output", output, *flags]
    assert main([str(word) for word in words]) == status
    return output


def byte_level_bpe(path, prefix_space=False):
    """Writes a small tokenizer of GPT-NeoX's kind, and returns it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=splitter.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["  "])
    tokenizer.save(str(path))
    return tokenizer
