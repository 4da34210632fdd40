"""The command line: parse, call the pipeline, print."""

from tf_train.cli.entry import execute, main

__all__ = ["execute", "main"]
