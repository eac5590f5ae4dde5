"""The tokenizer, chat templates and the incremental detokenizer."""
