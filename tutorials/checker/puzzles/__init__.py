"""Grades `torch.cuda` code by its result, its races, its waits and its order, and never by the clock."""
