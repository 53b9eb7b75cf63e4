"""One module for each loss. An algorithm's `AlgorithmConfig.loss` names it."""
