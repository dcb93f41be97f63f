"""What `streamscope bench` runs: this decoder and its peers, in turns, on the same weights."""
