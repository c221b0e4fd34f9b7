"""Reading and writing models, adapters and other programs' formats."""
