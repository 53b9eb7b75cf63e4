"""Direct Preference Optimization, and what it shares with a reward model's training."""

import logging
from itertools import groupby

import numpy as np

from nemo_rl_moe.trainer.algorithms.sft import SFT
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)


class Pairwise(SFT):
    """Trains on preference pairs as SFT does on chats. Its loss compares a pair's two episodes."""

    def validate(self, step: int) -> Metrics:
        """Return each metric's mean over all pairs and, with several sources, over each one's."""
        pairs, counts, by_source = self.run.validation, [], {}
        for source, rows in groupby(pairs, lambda pair: pair.source):
            groups = list(map(self.group_of, rows))
            by_source[source] = self.policy.evaluate(groups)
            counts.append(len(groups))
        metrics = {
            name: float(np.average([own[name] for own in by_source.values()], weights=counts))
            for name in by_source[pairs[0].source]
        }
        logger.info(
            f"validation after step {step}: loss {metrics['loss']:.4g} and accuracy "
            f"{metrics['accuracy']:.3f} on {len(pairs)} pairs"
        )
        for source, own in by_source.items() if len(by_source) > 1 else ():
            metrics |= {f"{name}/{source}": value for name, value in own.items()}
        return metrics


ALGORITHM = Pairwise
