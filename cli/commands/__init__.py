"""One file for each command. None imports torch until it is run."""
