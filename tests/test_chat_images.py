"""Images as users send them: good and bad sources, histories, saved chats and the terminal."""

import base64
import copy
import http.server
import io
import json
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile
from tiny import low_bit_model
from tiny_vision import (
    IMAGE,
    WRAPPERS,
    float_vision_model,
    image_part,
    parts,
    picture,
    vision_model,
)

import lowbit_llm
from lowbit_llm import Chat, cli
from lowbit_llm.chat import image_store, pictures, storage
from lowbit_llm.cli.attachments import split_sources

PLAIN = {"max_new_tokens": 3, "suppress_tokens": list(range(94, 264))}
FIXTURES = Path(__file__).parent / "fixtures"


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


PNG = file_of(picture(0))


@pytest.fixture
def chat():
    return Chat(*vision_model("gemma3"), **PLAIN)


@pytest.fixture
def server():
    """Serves PNG at /a.png, and lists the paths that it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200 if self.path == "/a.png" else 404)
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_): ...

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_every_source_of_one_image_is_one_image(chat, tmp_path, server):
    path, text = tmp_path / "a b.bmp", base64.b64encode(PNG).decode()
    picture(0).save(path)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    sources = [
        {"image": picture(0)},
        {"image": picture(0).convert("RGBA")},
        {"image": Image.open(path)},
        {"image": file_of(picture(0).rotate(90, expand=True), exif=exif)},
        {"path": path},
        {"image": str(path)},
        {"base64": text},
        {"url": f"data:image/png;base64,{text}"},
        {"type": "image_url", "image_url": {"url": f"{server.url}/a.png"}},
    ]
    question = [{"type": "image"} | each for each in sources]
    chat.send(question)
    assert question[4]["path"] is path
    path.unlink()
    chat.send("And now?")
    assert chat.history[0]["content"] == parts(*[picture(0)] * len(sources))
    assert [turn.encoded_images for turn in chat.stats] == [1, 0] and server.asked == ["/a.png"]


def test_transparency_is_white_and_16_bits_are_scaled():
    assert pictures.read_picture(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    grey = file_of(Image.fromarray(np.full((2, 2), 0x8000, np.uint16)))
    assert pictures.read_picture(grey).getpixel((0, 0)) == (128, 128, 128)


def test_a_bad_image_is_refused_by_name_and_the_chat_goes_on(chat, tmp_path, server, monkeypatch):
    chat.send(parts(picture(0), "Hello"))
    history = chat.history
    files = {"text.png": b"text", "cut.png": PNG[:-60], "empty.png": b""}
    files |= {f"{side}.png": png_claiming(side, side) for side in (8001, 10**4, 10**5)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(pictures, "_MOST_DOWNLOAD_BYTES", 50)
    for source, message in [
        (tmp_path / "text.png", "text.png .* no image format"),
        (tmp_path / "empty.png", "empty.png .* no image format"),
        (tmp_path / "cut.png", "cut.png .* truncated"),
        (tmp_path / "8001.png", "8001.png .* 8001 x 8001 .* 64,000,000"),
        (Image.open(tmp_path / "8001.png"), "8001.png .* 64,000,000"),
        (tmp_path / "10000.png", "10000.png .* 64,000,000"),
        (tmp_path / "100000.png", "100000.png .* 64,000,000"),
        (Image.new("RGB", (0, 5)), "0 x 5"),
        ("missing.png", "missing.png .* no such file"),
        (tmp_path, "no such file"),
        ("data:image/png;base64," + "A" * 10**5, r"data:image.{0,99} it holds no image"),
        (f"{server.url}/b.png", "b.png .* 404"),
        (f"{server.url}/a.png", "a.png .* a download may take"),
        (np.zeros((4, 4, 3)), "ndarray"),
        (None, r"history\[2\] has an image part with 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            chat.send([image_part(source), *parts("And this?")])
    with pytest.raises(ValueError, match="'video'.* only text and images"):
        chat.send([{"type": "video", "path": "a.mp4"}])
    with pytest.raises(ValueError, match="shows 1 images, and the history has 2"):
        chat.send(parts(picture(1)), chat_template="<start>")
    assert chat.history is history
    chat.send("Still there?")
    assert chat.stats[-1].reused_tokens >= chat.stats[0].prompt_tokens


def test_too_many_pixels_are_not_decoded(chat, monkeypatch):
    image, decoded = Image.open(io.BytesIO(png_claiming(9000, 9000))), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(ValueError, match="9000 x 9000 pixels"):
        chat.send(parts(image))
    assert not decoded


def test_what_the_processor_or_the_window_refuses_is_not_encoded():
    model, processor = vision_model("qwen3_5")
    model.model.visual.forward = None
    with pytest.raises(ValueError, match="refused the image <PIL image of 900 x 2>.*aspect ratio"):
        model.chat(processor, parts(picture(0, 900, 2)))
    with pytest.raises(ValueError, match="max_length is 20"):
        model.chat(processor, parts(picture(0)), max_length=20)


def test_what_fails_in_the_tower_is_named():
    model, processor = vision_model("gemma4")
    with pytest.raises(ValueError, match="tower refused the image <PIL image of 2 x 300>"):
        model.chat(processor, parts(picture(0, 2, 300)))  # taller than its table of positions


def test_the_tower_gets_6_bits():
    model, _ = vision_model("gemma3")
    tower, text = model.model.vision_tower, model.model.language_model.layers[2].mlp
    assert {m.parsed().format.bits for m in tower.modules() if hasattr(m, "parsed")} == {6}
    assert text.up_proj.parsed().format.bits == 4


def test_a_text_model_and_a_tokenizer_refuse_images_unread(server, tokenizer):
    model, processor = vision_model("gemma3")
    for chat, message in [
        (Chat(low_bit_model(), tokenizer), "LlamaForCausalLM is a text model"),
        (Chat(low_bit_model(), processor), "LlamaForCausalLM is a text model"),
        (Chat(model, tokenizer), "pass the model's processor"),
    ]:
        with pytest.raises(ValueError, match=f"a.png.*only text.*{message}"):
            chat.send([image_part(f"{server.url}/a.png")], **PLAIN)
        assert chat.send("Hello", **PLAIN) and not server.asked


def test_image_tokens_that_a_message_spells_are_text(chat):
    chat.send(parts(picture(0), "<start> and <img>"))
    assert chat._cache.token_ids.count(IMAGE) == 36
    assert "<start> and <img>" in chat._dialect.tokenizer.decode(chat._cache.token_ids)


def test_a_tokenizer_that_sanitizes_control_tokens_still_does():
    model, processor = vision_model("gemma3")
    for processor.tokenizer.sanitize_control_tokens, ends in (False, 2), (True, 1):
        (chat := Chat(model, processor, **PLAIN)).send(parts(picture(0), "</s>"))
        assert chat._cache.token_ids.count(processor.tokenizer.eos_token_id) == ends


def test_histories_without_a_cache_encode_once_and_see_edits(monkeypatch):
    model, processor = vision_model("gemma3")
    canvas, calls, prepare = picture(0), [], type(processor.image_processor).__call__
    _, history = model.chat(processor, parts(canvas, "Hello"), **PLAIN)
    model.model.vision_tower.register_forward_hook(lambda *_: calls.append("tower"))
    monkeypatch.setattr(
        type(processor.image_processor),
        "__call__",
        lambda *given, **options: calls.append("resize") or prepare(*given, **options),
    )

    def work():
        calls.clear()
        model.chat(processor, "More", history, **PLAIN)
        return calls

    canvas.paste(0, (0, 0, 9, 9))
    assert history[0][0] == parts(picture(0), "Hello") and not work()
    history[0][0][0]["image"].paste(0, (0, 0, 9, 9))
    assert work() == ["resize", "tower"] and not work()
    processor.image_processor.image_mean = [0.1] * 3
    assert work() == ["resize", "tower"]
    model.model.multi_modal_projector.mm_input_projection_weight.data += 1
    assert work() == ["resize", "tower"]


def test_the_model_keeps_few_images_and_a_chat_all_its_own(chat, monkeypatch):
    monkeypatch.setattr(image_store, "_RECENT_BYTES", 0)
    for question in (parts(picture(0)), parts(picture(1)), "More"):
        chat.send(question)
    chat.history = []
    for question in (parts(picture(2)), parts(picture(0))):
        chat.send(question)
    assert [turn.encoded_images for turn in chat.stats] == [1, 1, 0, 1, 1]


def test_a_saved_chat_holds_its_images(chat, tmp_path, server):
    chat.send(parts(picture(1), "Hello"))
    chat.history.append({"role": "user", "content": [image_part(f"{server.url}/a.png")]})
    chat.save(path := tmp_path / "chat")
    expected = [parts(picture(1), "Hello"), parts(picture(0))]

    def load(**options):
        loaded = Chat.load(path, *vision_model("gemma3"), **options)
        assert [each["content"] for each in loaded.history[::2]] == expected
        loaded.send("More")
        return loaded.stats[0].encoded_images

    assert (load(), load(history_only=True)) == (1, 2) and len(server.asked) == 1
    whole = path.read_bytes()
    path.write_bytes(whole[:-5000])
    with pytest.warns(UserWarning, match="cache in .* is damaged"):
        assert load() == 2
    place = whole.index(b"IDAT") + 40
    for damaged in (whole[:place], whole[:place] + bytes(8) + whole[place + 8 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="chat is damaged"):
            load()


def test_a_file_cannot_make_a_chat_fetch(chat, tmp_path, server, monkeypatch):
    chat.history = [{"role": "user", "content": [image_part(f"{server.url}/a.png")]}]
    monkeypatch.setattr(storage, "_take_pictures", lambda _: {})
    chat.save(tmp_path / "3")
    with monkeypatch.context() as older:
        older.setattr(storage, "VERSION", 2)
        chat.save(tmp_path / "2")
    with pytest.raises(ValueError, match="is damaged"):
        Chat.load(tmp_path / "3", *vision_model("gemma3"))
    with pytest.warns(UserWarning, match=r"lacks the image of history\[0\]"):
        loaded = Chat.load(tmp_path / "2", *vision_model("gemma3"))
    with pytest.raises(ValueError, match=r"history\[0\] has an image part with 0"):
        loaded.regenerate()
    assert not server.asked


def test_version_3_opens(chat):
    path = FIXTURES / "chat-v3.safetensors"
    loaded = Chat.load(path, *vision_model("gemma3"), history_only=True)
    assert loaded.history[0]["content"] == parts(Image.new("RGB", (8, 6), "red"), "你好 👋")
    assert loaded.send("More")


def test_paths_as_people_type_and_drag_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "Ann's cat (1).png"
    for name in (path.name, "Ann's", "b.png"):
        Path(name).touch()
    for typed in [
        path.name,
        f"~/{path.name}",
        f'"{path}"',
        f"& '{path}'",
        r"Ann\'s\ cat\ \(1\).png",
        r"'Ann'\''s cat (1).png'",
        path.as_uri(),
    ]:
        sources, question = split_sources(f"{typed}  b.png What's  this? ")
        assert [Path(each).resolve() for each in sources] == [path, tmp_path / "b.png"]
        assert question == "What's  this?"
    assert split_sources("'https://host/a.png' Hi") == (["https://host/a.png"], "Hi")


@pytest.fixture
def type_in(capsys, monkeypatch):
    def run_chat(folder, *lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        assert cli.main(["chat", str(folder), "--max-new-tokens", "2"]) == 0
        return capsys.readouterr().err

    return run_chat


def test_the_terminal_chat_on_a_converted_and_saved_model(tmp_path, type_in):
    source, saved, image = tmp_path / "float", tmp_path / "saved", tmp_path / "a b.png"
    float_vision_model("idefics3").save_pretrained(source)
    WRAPPERS["idefics3"][-1]().save_pretrained(source)
    auto = lowbit_llm.AutoModelForImageTextToText
    auto.from_pretrained(source, load_in_4bit=True).save_low_bit(saved)
    image.write_bytes(PNG)
    lines = ["/image missing.png", f"/image {image}", "/undo", f"/image {image}", "One", "/retry"]
    lines += [f"/image '{image}' Two", "/undo", "Three", f"/save {tmp_path}/chat"]
    said = type_in(saved, *lines)
    assert "error: There is no file missing.png" in said and "removed: <image> Two" in said
    assert said.count("image encoded") == 1 and said.count("reused") == 4
    processor = transformers.AutoProcessor.from_pretrained(saved)
    history = Chat.load(tmp_path / "chat", auto.load_low_bit(saved), processor).history
    assert [each["content"] for each in history[::2]] == [parts(picture(0), "One"), "Three"]


def test_without_its_processor_a_model_saves_whole_and_chats_in_text(
    tmp_path, type_in, tokenizer, monkeypatch
):
    def refuse(*_, **__):
        raise ImportError("It requires torchvision.")

    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", refuse)
    source, saved, settings = tmp_path / "float", tmp_path / "saved", {"patch_size": 4}
    float_vision_model("qwen3_5").save_pretrained(source)
    copy.deepcopy(tokenizer).save_pretrained(source)
    (source / "preprocessor_config.json").write_text(json.dumps(settings))
    assert cli.main(["convert", str(source), str(saved)]) == 0
    assert json.loads((saved / "preprocessor_config.json").read_text()) == settings
    monkeypatch.chdir(tmp_path)
    picture(0).save("a.png")
    said = type_in(saved, "/image a.png", "Hello")
    assert "image a.png is refused" in said and "torchvision" in said and "reused" in said
