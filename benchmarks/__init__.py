"""`streamscope bench`: this decoder's speed, beside that of its peers."""
