import os
import time


def score(_prompt, completion, row):
    if completion == "hang":
        time.sleep(1e6)
    if completion == "raise":
        raise ValueError("the planted fault")
    if completion == "die":
        os._exit(1)
    if completion == "hoard":
        return len(bytearray(5 << 30))
    return {"nan": float("nan"), "nothing": None}.get(completion, completion == row["answer"])
