"""Turns a GPU's product name into its class, the same way for a worker and for an offer."""

import re

_BRANDS = {"nvidia", "geforce", "tesla", "quadro", "q"}
_SUFFIXES = ("d", "ti", "super", "ada", "laptop")
# vast.ai writes "RTX 4070S Ti" for NVIDIA's "RTX 4070 Ti SUPER".
_SHORT_SUPER = re.compile(r"([gr]tx[ _]?\d{4})[ _]?s(?=ti|[ _]|$)")


def model_class(model: str) -> str:
    """h100 for "NVIDIA H100 80GB HBM3", a100 for "NVIDIA A100-SXM4-40GB", rtx4090, rtx3080ti."""
    name = _SHORT_SUPER.sub(r"\1 super ", model.lower())
    words = [word for word in re.findall(r"[a-z0-9]+", name) if word not in _BRANDS]
    number = next((i for i, word in enumerate(words) if re.search(r"\d", word)), len(words))
    suffixes = [word for word in _SUFFIXES if word in words[number + 1 :]]
    return "".join([*words[: number + 1], *suffixes]) or "gpu"
