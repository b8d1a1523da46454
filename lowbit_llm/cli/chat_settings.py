"""The argument of /set, in our words or in Ollama's."""

import math

from .conversation import Options

# The type, and the least and the greatest value.
_RANGES = {
    "temperature": (float, 0, math.inf),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, 2**31),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, math.inf),
    "max_new_tokens": (int, 1, 2**31),
    "seed": (int, 0, 2**32),
}
_OLLAMAS_NAMES = {"num_predict": "max_new_tokens", "repeat_penalty": "repetition_penalty"}
_SAMPLING = "temperature", "top_p", "top_k", "min_p"
USAGE = (
    f"/set NAME VALUE for {', '.join(_RANGES)}; the value may be default. /set think, /set nothink"
)


def parse_setting(text: str) -> Options:
    words = text.replace("=", " ").removeprefix("parameter ").split()
    if words in (["think"], ["nothink"]):
        return {"enable_thinking": words == ["think"]}
    name = "".join(words[:1]).replace("-", "_")
    if (name := _OLLAMAS_NAMES.get(name, name)) not in _RANGES or len(words) != 2:
        raise ValueError(f"Type {USAGE}.")
    if words[1] == "default":
        return {name: None} | ({"do_sample": None} if name == "temperature" else {})
    kind, least, most = _RANGES[name]
    try:
        value = kind(words[1])
    except ValueError:
        value = math.nan
    if not least <= value <= most or value == math.inf:
        number = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {number} from {least}{' to 1' * (most == 1)}.")
    if name == "temperature" and value == 0:
        return dict.fromkeys(_SAMPLING) | {"do_sample": False}
    return {name: value} | ({"do_sample": True} if name in _SAMPLING else {})
