"""Functions inside which a wait has a cause of its own. `analysis/causes.py` treats them as operators."""

_KNOWN = {
    "<genexpr>": ("amp/grad_scaler.py", "GradScaler.step"),  # its sum over `found_inf`
    "_apply": ("torch/nn/modules/module.py", "Module.to"),
    "load_state_dict": ("torch/nn/modules/module.py", "load_state_dict"),
    "save": ("torch/serialization.py", "torch.save"),
    "save_file": ("safetensors/torch.py", "torch.save"),
    "load": ("torch/serialization.py", "torch.load"),
    "from_pretrained": ("transformers/modeling_utils.py", "torch.load"),
    "_materialize_copy": ("transformers/core_model_loading.py", "torch.load"),  # on threads of its own
    "_detect_is_causal_mask": ("torch/nn/modules/transformer.py", "is_causal"),
    "__init__": ("torch/distributions/distribution.py", "validate_args"),
    "_validate_sample": ("torch/distributions/distribution.py", "validate_args"),
}


def operator_inside(function: str, file: str) -> str:
    known = _KNOWN.get(function)
    return known[1] if known and known[0] in file.replace("\\", "/") else ""
