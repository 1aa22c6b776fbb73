"""A process that does the tasks named on its standard input, and answers each with an exit code.

It imports torch once and forks for every task, so each run starts at once, and its memory and its crashes are its own.
"""

import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait

import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401  # the optimisers import it on first use

from .train_and_test import work


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a library that prints must not be taken for an answer
    while line := sys.stdin.readline():
        process = multiprocessing.get_context("fork").Process(target=work, args=[json.loads(line)])
        process.start()
        if process.sentinel not in wait([process.sentinel, sys.stdin.fileno()]):
            process.terminate()  # the study is gone; training saves a checkpoint first
            process.join()
            return
        process.join()
        print(process.exitcode, file=answers)


if __name__ == "__main__":
    serve()
