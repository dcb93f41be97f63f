"""What a run leaves behind: records of what happened when, and what can be read from them."""
