"""What only the simulated devices can show. `make test-simulated` runs these."""

from tests.gpu.conftest import cpu, cuda, rig  # noqa: F401
from tests.support import simulated_cuda

collect_ignore_glob = [] if simulated_cuda.is_active() else ["test_*.py"]
