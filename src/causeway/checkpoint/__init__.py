"""A folder or Hub id, to its config, tokenizer and tensors."""
