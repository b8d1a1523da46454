"""Images reach every wrapper's text model as in transformers, fused and with the same bits."""

import copy

import pytest
import torch
import transformers
from PIL import Image
from tiny import last_call_was_fused, relative_error
from tiny_vision import WRAPPERS, float_vision_model, parts, picture, vision_model

import lowbit_llm
from lowbit_llm import Chat, generate_many
from lowbit_llm.generation.runner import ForwardRunner, ProgramRunner
from lowbit_llm.models.vision_wrappers import VISION_WRAPPERS

PLAIN = {"max_new_tokens": 4, "suppress_tokens": list(range(94, 264))}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}
# Bidirectional spans with windows; M-RoPE with recurrent state; rows added after layers.
KINDS = ["gemma3", "qwen3_5", "qwen3_vl"]
FIRST = parts("Look:", picture(0), "what is it?")
SECOND = parts(picture(1, 32, 56), "and", picture(0), "differ?")


def send(chat, question, **options):
    """The prompt and reply as ids, and the logits of the reply's printable tokens."""
    seen = []
    listener = [lambda ids, scores: seen.append((ids, scores[0, :94].clone())) or scores]
    chat.send(question, logits_processor=listener, **options)
    return seen[-1][0], torch.stack([scores for _, scores in seen])


def inputs_of(processor, *questions, history=()):
    chats = [[*history, {"role": "user", "content": each}] for each in questions]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    options["processor_kwargs"] = {"padding": True, "padding_side": "left"}
    return processor.apply_chat_template(chats, add_generation_prompt=True, **options)


@torch.no_grad()
def forced_logits(model, inputs, ids):
    """Those of one forward call, from the prompt's last token to the last of `ids`."""
    length, inputs = inputs["input_ids"].shape[1], dict(inputs)
    assert torch.equal(inputs["input_ids"], ids[:, :length])
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, ids.shape[1] - length))
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return model(**inputs).logits[0, length - 1 :, :94]


@pytest.fixture
def only_ops(monkeypatch):
    monkeypatch.setattr(ForwardRunner, "step", None)


def test_every_wrapper_is_tested():
    assert {name.split()[0] for name in WRAPPERS} == VISION_WRAPPERS.keys()


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_chat_sees_what_transformers_sees(name, only_ops):
    model, processor = vision_model(name, "require")
    chat = Chat(model, processor, **PLAIN)
    ids, logits = send(chat, FIRST)
    inputs = inputs_of(processor, FIRST)
    assert torch.equal(logits, forced_logits(model, inputs, ids))
    assert all(last_call_was_fused(model))
    generated = model.generate(**inputs, **PLAIN, **LOGITS)
    assert torch.equal(torch.cat(generated.logits)[:, :94], logits)
    assert hasattr(generated, "speculation")  # only our own loop gives it

    inputs = inputs_of(processor, SECOND, history=chat.history)
    ids, logits = send(chat, SECOND)
    assert chat.stats[1].reused_tokens >= chat.stats[0].prompt_tokens
    assert [turn.encoded_images for turn in chat.stats] == [1, 1]
    assert relative_error(logits, forced_logits(lowbit_llm.dequantize(model), inputs, ids)) < 0.06


@pytest.mark.parametrize("name", KINDS)
def test_chunks_drafts_batches_and_saved_chats_change_no_bit(
    name, only_ops, monkeypatch, cheap_drafts, tmp_path
):
    model, processor = vision_model(name)
    chat = Chat(model, processor, **PLAIN)
    chat.send(FIRST)
    chat.save(tmp_path / "chat")
    history = chat.history
    _, expected = send(chat, SECOND)

    resumed = Chat.load(tmp_path / "chat", twin := copy.deepcopy(model), processor)
    assert torch.equal(send(resumed, SECOND)[1], expected)
    assert resumed.stats[0].reused_tokens == chat.stats[1].reused_tokens
    assert resumed.stats[0].encoded_images == 1 and resumed.history == chat.history

    # The same tokens in the same places, for other pixels.
    questions = [FIRST, parts("Look:", picture(2), "what is it?"), "No image"]
    options = PLAIN | {"max_new_tokens": 12}
    alone = [model.chat(processor, each, **options)[0] for each in questions]
    chats = [[{"role": "user", "content": each}] for each in questions]
    for streams in (1, 3):
        results = generate_many(model, processor, chats, max_streams=streams, **options)
        assert [result.text for result in results] == alone and alone[0] != alone[1]

    monkeypatch.setattr(ProgramRunner, "piece_tokens", lambda self, _, unread, __: min(unread, 7))
    cold = Chat(model, processor, history=history, assistant_model=twin, **PLAIN)
    assert torch.equal(send(cold, SECOND)[1], expected)
    assert cold.stats[0].speculation.drafted and not cold.stats[0].reused_tokens


@pytest.mark.parametrize("name", KINDS[:2])
def test_an_edit_keeps_the_cache_up_to_what_changed(name):
    model, processor = vision_model(name)
    chat, start = Chat(model, processor, **PLAIN), len("<u:Look:")
    chat.send(parts("Look:", picture(0), "what is it? " * 3))
    for question, encoded in (FIRST, 0), (parts("Look:", picture(2), "what is it?"), 1), (FIRST, 0):
        chat.undo()
        logits, stats = send(chat, question)[1], chat.stats[-1]
        assert torch.equal(logits, send(Chat(model, processor, **PLAIN), question)[1])
        assert stats.encoded_images == encoded
        assert (stats.reused_tokens > start + 24) == (len(chat.stats) == 2)


@pytest.mark.parametrize("name", KINDS[:2])
def test_generate_gives_each_row_of_a_padded_batch_its_own_images(name, only_ops):
    model, processor = vision_model(name)
    questions = [FIRST, parts("Hello, a longer one", picture(3))]
    batch = model.generate(**inputs_of(processor, *questions), **PLAIN, **LOGITS)
    for row, question in enumerate(questions):
        alone = model.generate(**inputs_of(processor, question), **PLAIN, **LOGITS)
        # The tower's float operations round differently in a batch.
        assert relative_error(torch.stack(batch.logits)[:, row], torch.cat(alone.logits)) < 0.02


@pytest.mark.parametrize("name", KINDS)
def test_the_models_own_forward_sees_the_same(name):
    """In float, so that nothing hides in rounding."""
    stock, processor = float_vision_model(name), WRAPPERS[name][-1]()
    model = copy.deepcopy(stock)
    lowbit_llm.loading.equip.equip(model, None, False, None)
    chat = Chat(model, processor, **PLAIN)
    chat.send(FIRST)
    inputs = inputs_of(processor, SECOND, history=chat.history)
    for options in ({}, {"use_cache": False}):
        ids, logits = send(chat, SECOND, **options)
        assert relative_error(logits, forced_logits(stock, inputs, ids)) < 1e-4
        chat.undo()
    beams = stock.generate(**inputs, num_beams=2, **PLAIN)[0, inputs["input_ids"].shape[1] :]
    assert chat.send(SECOND, num_beams=2) == processor.decode(beams)


@pytest.mark.slow(60)
def test_smolvlm_names_colours_and_encodes_each_picture_once(tmp_path, only_ops):
    name, auto = "HuggingFaceTB/SmolVLM-256M-Instruct", lowbit_llm.AutoModelForImageTextToText
    auto.from_pretrained(name, load_in_4bit=True).save_low_bit(tmp_path)
    model, calls = auto.load_low_bit(tmp_path, optimize_model="require"), []
    processor = transformers.AutoProcessor.from_pretrained(tmp_path, do_image_splitting=False)
    model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    chat = Chat(model, processor, max_new_tokens=6)
    for colour, other in ("red", "blue"), ("blue", "red"):
        image = Image.new("RGB", (256, 256), colour)
        question = "What is the main colour of this image? Answer with one word."
        reply = chat.send(parts(image, question)).lower()
        assert colour in reply and other not in reply
    assert chat.send("Is there any text in the last image?")
    assert len(calls) == 2 and chat.stats[2].reused_tokens >= chat.stats[1].prompt_tokens
