"""Collected again here, these tests get this folder's `rig`."""

from tests.distributed.test_generation import *  # noqa: F403
from tests.distributed.test_layouts import *  # noqa: F403
from tests.distributed.test_moe_layer import *  # noqa: F403
from tests.distributed.test_parity import *  # noqa: F403
from tests.distributed.test_routing import *  # noqa: F403
from tests.distributed.test_training import *  # noqa: F403
