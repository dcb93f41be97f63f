"""Grades a learner's file for `streamscope check`, and puts their kernel into the model for `--kernel`."""
