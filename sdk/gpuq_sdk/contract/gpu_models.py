"""Turns a GPU's product name into its class, the same way for a worker and for an offer."""

import re

_BRANDS = {"nvidia", "geforce", "tesla", "quadro"}


def model_class(model: str) -> str:
    """h100 for "NVIDIA H100 80GB HBM3", a100 for "NVIDIA A100-SXM4-40GB", rtx4090, rtx3080ti."""
    words = [word for word in re.findall(r"[a-z0-9]+", model.lower()) if word not in _BRANDS]
    number = next((i for i, word in enumerate(words) if re.search(r"\d", word)), len(words))
    suffixes = [word for word in words[number + 1 : number + 3] if word in ("ti", "super", "ada")]
    return "".join([*words[: number + 1], *suffixes]) or "gpu"
