"""OpenAI's gpt-oss."""

from ..layout import Layout
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import SOFTMAX, SOFTMAX_OF_CHOSEN, experts, windows
from ..steps import stack_experts


def gpt_oss(get: Metadata) -> Layout:
    rope = read_rope(get)
    settings = {
        "intermediate_size": get("expert_feed_forward_length", get("feed_forward_length")),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
        **experts(get, "num_local_experts", SOFTMAX, SOFTMAX_OF_CHOSEN),
        **windows(get, 2, get("attention.sliding_window")),
    }
    steps = [stack_experts(transposed=True, interleaved=True)]
    return Layout("gpt_oss", settings, steps, {"ffn_gate_inp": "mlp.router"})


ARCHITECTURES = {"gpt-oss": gpt_oss}
MODEL_TYPES = ("gpt_oss",)
