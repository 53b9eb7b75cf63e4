"""Collected again here, these tests get this folder's `rig`."""

from tests.test_generation import *  # noqa: F403
from tests.test_layouts import *  # noqa: F403
from tests.test_moe_layer import *  # noqa: F403
from tests.test_parity import *  # noqa: F403
from tests.test_routing import *  # noqa: F403
from tests.test_training import *  # noqa: F403
