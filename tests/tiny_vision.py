"""Small random vision models of every wrapper, with transformers' own processors."""

import copy
import functools
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import byte_tokenizer
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature
from transformers.models.pixtral import image_processing_pil_pixtral

import lowbit_llm

START, END, VIDEO, AUDIO, IMAGE = range(259, 264)
_SIZE = 128
_TEXT = {"vocab_size": 264, "hidden_size": _SIZE, "intermediate_size": 128, "head_dim": 64}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TEXT |= {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
# Only a later layer shows what the tokens of an image have seen.
_SLIDING = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
_SLIDING |= {"num_hidden_layers": 3, "sliding_window": 24}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 4}
_TOWER |= {"num_attention_heads": 2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": _SIZE, "patch_size": 4, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3_ROPE = {"rope_parameters": _MROPE | {"mrope_section": [12, 10, 10]}}
_QWEN35 = {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.25}}
_QWEN35 |= _HYBRID
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
_QWEN4 = _QWEN35 | {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_head_dim": 64}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 72, "intermediate_size": ...}
_QWEN4_MOE = _QWEN4 | _SHARED_EXPERT
_QWEN4_MOE |= {"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 2}
_QWEN4_MOE |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 1}
_GEMMA4 = _SLIDING | {"global_head_dim": 128, "final_logit_softcapping": 5.0}
_PER_LAYER = {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 32}
_LFM = {"layer_types": ["conv", "full_attention"], "head_dim": ...}


def _tokenizer(mark, image="<img>", start="<start>", end="<end>"):
    """The template with `mark` for an image, and the tokenizer with the ids above."""
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens([start, end, "<|video|>", "<audio>", image], special_tokens=True)
    names = {"image_token": image, "video_token": "<|video|>", "audio_token": "<audio>"}
    names |= dict.fromkeys(
        ("boi_token", "boa_token", "vision_start_token", "image_start_token"), start
    )
    names |= dict.fromkeys(("eoi_token", "eoa_token", "vision_end_token", "image_end_token"), end)
    tokenizer._set_model_specific_special_tokens(names)
    return {"tokenizer": tokenizer, "chat_template": _TEMPLATE.replace("MARK", mark)}


def _without_video(kind, **arguments):
    """The part for videos needs torchvision."""
    videos = BaseImageProcessor(num_frames=None, fps=None)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, kind)(video_processor=videos, **arguments)


def _qwen_processor(kind="Qwen3VLProcessor"):
    size = {"shortest_edge": 64, "longest_edge": 2**14}
    return _without_video(
        kind,
        image_processor=transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size),
        **_tokenizer("<start><img><end>"),
    )


def _gemma3_processor():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    return transformers.Gemma3Processor(images, image_seq_length=36, **_tokenizer("<start>"))


def _gemma4_processor(kind="Gemma4"):
    """The unified model's own image processor needs torchvision, and is this one if unpooled."""
    return _without_video(
        f"{kind}Processor",
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessorPil(
            patch_size=4, max_soft_tokens=70, pooling_kernel_size=2 if kind == "Gemma4" else 1
        ),
        **_tokenizer("<img>"),
    )


def _mistral_processor():
    # Its module takes one function from a module that needs torchvision.
    twin = {"transformers.models.pixtral.image_processing_pixtral": image_processing_pil_pixtral}
    with mock.patch.dict(sys.modules, twin):
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
    names = _tokenizer("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return PixtralProcessor(images, patch_size=4, spatial_merge_size=2, **names)


def _idefics_parts(kind):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = getattr(transformers, f"{kind}ImageProcessorPil")(**sizes)
    names = _tokenizer("<image>", "<image>", "<fake_token_around_image>", "<end_of_utterance>")
    return {"image_processor": images, "image_seq_len": 4, **names}


def _idefics_processor():
    return transformers.Idefics3Processor(**_idefics_parts("Idefics3"))


def _smolvlm_processor():
    with mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str):  # for videos
        return _without_video("SmolVLMProcessor", **_idefics_parts("SmolVLM"))


class _LfmOptions(transformers.processing_utils.ImagesKwargs, total=False):
    return_row_col_info: bool


class _LfmImages(BaseImageProcessor):
    """One tile for each image, in the layout of transformers' class, which needs torchvision."""

    use_thumbnail, valid_kwargs = False, _LfmOptions

    def _merge_and_standardize_kwargs(self, **_):
        return {"tile_size": 64, "downsample_factor": 2, "encoder_patch_size": 4}

    def fetch_images(self, images):
        return images

    def __call__(self, images, **_):
        arrays = [torch.tensor(np.array(each)) / 127.5 - 1 for row in images for each in row]
        patches = [each.unfold(0, 4, 4).unfold(1, 4, 4).flatten(0, 1).flatten(1) for each in arrays]
        sizes, ones = [each.shape[:2] for each in arrays], [1] * len(arrays)
        values = torch.stack(
            [torch.cat([each, torch.zeros(256 - len(each), 48)]) for each in patches]
        )
        mask = torch.stack([torch.arange(256) < len(each) for each in patches]).int()
        fields = {"image_rows": ones, "image_cols": ones, "image_sizes": sizes}
        fields |= {"pixel_attention_mask": mask, "spatial_shapes": torch.tensor(sizes) // 4}
        return BatchFeature({"pixel_values": values, **fields})


def _qwen(text_type, text, **tower):
    fields = {"vision_config": _QWEN_TOWER | tower, "video_token_id": VIDEO}
    return text_type, text, fields | {"vision_start_token_id": START}, _qwen_processor


def _gemma4(kind, text, tower):
    fields = {"vision_config": tower, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    text_type = "gemma4_text" if kind == "Gemma4" else "gemma4_unified_text"
    return text_type, _GEMMA4 | text, fields, functools.partial(_gemma4_processor, kind)


_GEMMA3_TEXT = _SLIDING | {"query_pre_attn_scalar": 64}
_GEMMA3 = {"vision_config": _TOWER | {"image_size": 24}, "mm_tokens_per_image": 36}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 64}
_UNIFIED_TOWER = {"patch_size": 4, "pooling_kernel_size": 1, "mm_posemb_size": 70}
_UNIFIED_TOWER |= {"mm_embed_dim": 64, "output_proj_dims": 64}
_IDEFICS = {"vision_config": _TOWER | {"image_size": 16}, "pad_token_id": 256}
_LFM2_VL = {"vision_config": _TOWER | {"vision_use_head": False}, "projector_hidden_size": 64}
_LFM3_TOWER = _TOWER | {"num_key_value_heads": 2, "layer_types": ["full_attention"]}

# The text model's type and fields, the wrapper's fields, and its processor. A name's first word is
# the model type.
WRAPPERS = {
    "gemma3": ("gemma3_text", _GEMMA3_TEXT, _GEMMA3, _gemma3_processor),
    "gemma3 with its image token past the vocabulary": (
        "gemma3_text",
        _GEMMA3_TEXT | {"vocab_size": IMAGE},
        _GEMMA3,
        _gemma3_processor,
    ),
    "gemma4 causal": _gemma4("Gemma4", _PER_LAYER, _GEMMA4_TOWER),
    "gemma4": _gemma4(
        "Gemma4",
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _GEMMA4_TOWER,
    ),
    "gemma4_unified": _gemma4("Gemma4Unified", {}, _UNIFIED_TOWER),
    "idefics3": ("llama", {}, _IDEFICS, _idefics_processor),
    "lfm2_vl": (
        "lfm2",
        _LFM,
        _LFM2_VL,
        lambda: transformers.Lfm2VlProcessor(_LfmImages(), **_tokenizer("<img>")),
    ),
    "lfm3_vl": (
        "lfm3",
        _LFM,
        {"vision_config": _LFM3_TOWER, "projector_hidden_size": 64, "video_token_id": VIDEO},
        functools.partial(_qwen_processor, "Lfm3VlProcessor"),
    ),
    "mistral3": (
        "ministral3",
        {},
        {"vision_config": _TOWER | {"image_size": 64}},
        _mistral_processor,
    ),
    "qwen3_5": _qwen("qwen3_5_text", _QWEN35),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text", _QWEN35 | _SHARED_EXPERT),
    "qwen3_vl": _qwen("qwen3_vl_text", _QWEN3_ROPE, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe_text", _QWEN3_ROPE | _EXPERTS, deepstack_visual_indexes=[0]
    ),
    "qwen4": _qwen("qwen4_text", _QWEN4),
    "qwen4_exp": _qwen("qwen4_exp_text", _QWEN4_MOE),
    "qwen4_moe": _qwen("qwen4_moe_text", _QWEN4_MOE),
    "smolvlm": ("llama", {}, _IDEFICS, _smolvlm_processor),
}


def float_vision_model(name):
    text_type, text_fields, fields, _ = WRAPPERS[name]
    text = {key: value for key, value in (_TEXT | text_fields).items() if value is not ...}
    fields = copy.deepcopy(fields | {"text_config": text | {"model_type": text_type}})
    # With a tied head, a random model repeats its last token whatever it sees.
    config = transformers.AutoConfig.for_model(name.split()[0], tie_word_embeddings=False, **fields)
    config.image_token_id = IMAGE
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for parameter_name, parameter in model.named_parameters():
            if parameter.dim() >= 2:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif parameter_name.endswith("A_log"):  # from a memory of 100 tokens to one of 1
                parameter.copy_(torch.linspace(-5, -0.5, len(parameter)))
            elif parameter_name.endswith("q_norm.weight") and name.startswith("gemma4"):
                parameter /= 8  # its attention has no scale of its own
    return model


@functools.cache
def _converted(name, optimize):
    return lowbit_llm.optimize_model(
        float_vision_model(name), optimize_llm=optimize, tokenizer=byte_tokenizer()
    )


def vision_model(name, optimize=True):
    """A low-bit model that has seen no image yet, and its processor."""
    return copy.deepcopy(_converted(name, optimize)), WRAPPERS[name][-1]()


def picture(seed, width=48, height=32):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def image_part(source):
    return {"type": "image", "image": source}


def parts(*contents):
    """Of texts and PIL images."""
    return [
        {"type": "text", "text": each} if isinstance(each, str) else image_part(each)
        for each in contents
    ]
