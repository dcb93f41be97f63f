"""Text to token ids, and back. Start with `tokenizer.py`."""
