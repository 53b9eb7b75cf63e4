"""Print where four GPU ranks land, and what the checks of nodes find.

python -m tests.support.attached_probe ADDRESS
"""

import json
import sys
from pathlib import Path

from nemo_rl_moe.cluster import attach
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.errors import InputError

if __name__ == "__main__":
    cfg = with_defaults({"cluster": {"num_nodes": 2, "gpus_per_node": 2}})["cluster"]
    with attach.attach(sys.argv[1], cfg, None, None) as cluster:
        cluster.occupy(4)
        found = {
            "nodes": [place.node for place in cluster.places],
            "devices": [place.device for place in cluster.places],
            "gpus": [place.gpu_id for place in cluster.places],
        }
        versions = attach._versions() | {"torch": "1.0"}
        attach._versions, cluster.weights = lambda: versions, [Path("/no/such/model")]
        try:
            cluster.occupy(4)
        except InputError as error:
            found["faults"] = str(error).splitlines()
    print(json.dumps(found))
