"""Model families: from a Hugging Face `config.json` to Megatron's fields, importing neither."""
