"""What the data and the loss agree on. It needs no torch, so that the data need none."""

IGNORED = -100  # the target of a token that does not count
