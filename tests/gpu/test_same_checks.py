"""Collected again here, these tests get this folder's `rig`."""

from tests.distributed.test_distillation import (  # noqa: F401
    test_distillation_gives_one_ranks_numbers,
    test_opd_gives_one_ranks_numbers,
)
from tests.distributed.test_engine_mismatch import (  # noqa: F401
    test_the_float32_head_does_not_round_its_logits,
)
from tests.distributed.test_generation import *  # noqa: F403
from tests.distributed.test_layouts import *  # noqa: F403
from tests.distributed.test_moe_layer import *  # noqa: F403
from tests.distributed.test_own_algorithm import (  # noqa: F401
    test_the_entropy_bonus_agrees_with_transformers,
)
from tests.distributed.test_parity import *  # noqa: F403
from tests.distributed.test_ppo import (  # noqa: F401
    test_a_layout_gives_one_ranks_numbers as test_ppo_gives_one_ranks_numbers,
)
from tests.distributed.test_preference import (  # noqa: F401
    test_a_layout_gives_one_ranks_preference_numbers,
)
from tests.distributed.test_reward_model import (  # noqa: F401
    judge,
    test_each_episode_gets_transformers_score,
)
from tests.distributed.test_routing import *  # noqa: F403
from tests.distributed.test_sft import test_its_loss_and_gradients_are_transformers  # noqa: F401
from tests.distributed.test_shared_prefixes import (  # noqa: F401
    test_the_gradient_is_that_of_separate_rows,
)
from tests.distributed.test_training import *  # noqa: F403
from tests.distributed.test_turns import test_the_cache_is_kept_between_turns  # noqa: F401
