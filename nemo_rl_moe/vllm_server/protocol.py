"""The messages between a rank and its vLLM process.

The rank sends `(method, arguments)`. It gets any number of PROGRESS messages, and then a RESULT or
an ERROR. They hold plain values only, as the two sides' NumPy and torch may differ.
"""

import os
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple

PROGRESS, RESULT, ERROR = "progress", "result", "error"
SampleId = tuple[int, int]  # the request's number, and the sample's


class Sample(NamedTuple):
    id: SampleId
    prompt: list[int]
    seed: int
    max_tokens: int
    stop_strings: tuple[str, ...] = ()


class Completion(NamedTuple):
    id: SampleId
    tokens: list[int]
    logprobs: list[float]
    stopped: bool
    routes: bytes | None  # a .npy file of [token, layer, top-k]
    earlier_versions: list[int]  # the weight version of each token from before the last update
    top: bytes  # float32 [token, 2, count]: the likeliest tokens' ids and log-probabilities


def serve(socket: int) -> None:
    """Answer calls until the socket closes or one fails, after which vLLM's state is unknown."""
    connection = Connection(socket)
    try:
        from nemo_rl_moe.vllm_server.server import Server

        server = Server(report=lambda value: connection.send((PROGRESS, value)))
        while True:
            method, arguments = connection.recv()
            connection.send((RESULT, getattr(server, method)(*arguments)))
    except Exception as error:
        connection.send((ERROR, (f"{type(error).__name__}: {error}", traceback.format_exc())))
    finally:
        os._exit(1)  # vLLM's own shutdown would wait for peers that may be gone
