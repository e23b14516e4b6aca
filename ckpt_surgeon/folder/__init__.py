"""The small files beside the weights: the tokenizer, chat templates, and generation and processor settings."""
