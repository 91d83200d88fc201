"""The tokenizer, chat template and sampler, translated for the runtime."""
