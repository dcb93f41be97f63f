"""What `--device` and `load` accept. The commands check it before they import torch."""

DEVICE_NAMES = r"auto|cpu|interpreter|cuda|cuda:[0-9]+(,cuda:[0-9]+)*"
DEVICE_NAMES_IN_WORDS = "auto, cuda, cuda:N, cpu or interpreter, or several GPUs as in cuda:0,cuda:1"
