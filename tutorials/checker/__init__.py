"""Tests a learner's kernel for `streamscope check`, and puts it into the model for `--kernel`."""
