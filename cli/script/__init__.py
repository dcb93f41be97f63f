"""`streamscope run`. The script has a process of its own, so that its recording outlasts any crash."""
