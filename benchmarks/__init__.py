"""Every measurement of speed: `streamscope bench`, and the scripts of docs/performance.md."""
