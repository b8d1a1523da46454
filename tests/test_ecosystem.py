"""Other libraries, unchanged, on real models: freshly converted and reloaded."""

import gc
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from tiny import SMOL, float_model, low_bit_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm.loading.gc_pause import gc_paused
from lowbit_llm.nn.packed_module import is_low_bit

QUESTION = "What is the capital of France?"
CHAT = [{"role": "user", "content": QUESTION}]
SHORT = {"max_new_tokens": 10, "do_sample": False}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module", params=["fresh", "reloaded"])
def model(request, smol_folder):
    """Both by stock transformers."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if request.param == "reloaded":
        return load(smol_folder)
    return load(SMOL, quantization_config=lowbit_llm.LowBitConfig())


@pytest.fixture(scope="module")
def expected(smol_folder, smol_tokenizer):
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(smol_folder)
    reply = model.chat(smol_tokenizer, QUESTION, **SHORT)[0]
    assert "Paris" in reply
    return reply


@pytest.fixture
def pipe(model, smol_tokenizer):
    options = {"tokenizer": smol_tokenizer, "device": "cpu", **SHORT}
    return transformers.pipeline("text-generation", model, **options)


@pytest.mark.slow(15)
def test_pipeline_chats_and_batches(pipe, expected):
    assert all(layer.fused for layer in lowbit_llm.explain(pipe.model).layers)
    other = [{"role": "user", "content": "Hi"}]
    batch = pipe([CHAT, other], batch_size=2)
    assert batch[0][0]["generated_text"][-1]["content"] == expected and batch[1] == pipe(other)


def test_text_iterator_streamer(model, smol_tokenizer, expected):
    options = {"skip_prompt": True, "skip_special_tokens": True, "timeout": 60}
    streamer = transformers.TextIteratorStreamer(smol_tokenizer, **options)
    inputs = smol_tokenizer.apply_chat_template(
        CHAT, add_generation_prompt=True, return_tensors="pt"
    )
    threading.Thread(
        target=model.generate, kwargs={**inputs, **SHORT, "streamer": streamer}
    ).start()
    assert "".join(streamer) == expected


def test_langchain(pipe, smol_folder, expected):
    from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

    llm = HuggingFacePipeline(pipeline=pipe, model_id=str(smol_folder))
    assert llm.invoke("1, 2, 3,").startswith("1, 2, 3, 4, 5")
    chat = ChatHuggingFace(llm=llm, tokenizer=pipe.tokenizer)
    assert chat.invoke(QUESTION).content.endswith(expected)


@pytest.mark.slow(10)
def test_llamaindex(model, smol_tokenizer, expected):
    from llama_index.core.llms import ChatMessage
    from llama_index.llms.huggingface import HuggingFaceLLM

    llm = HuggingFaceLLM(model=model, tokenizer=smol_tokenizer, max_new_tokens=10)
    assert llm.chat([ChatMessage(role="user", content=QUESTION)]).message.content == expected
    assert list(llm.stream_complete("1, 2, 3,"))[-1].text.startswith(" 4, 5")


@pytest.mark.slow(10)
def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = ["A cat sits on the mat.", "Stocks fell on Monday."]
    expected = SentenceTransformer(MINILM).encode(texts, convert_to_tensor=True)
    options = {"quantization_config": lowbit_llm.LowBitConfig()}
    encoder = SentenceTransformer(MINILM, model_kwargs=options)
    vectors = encoder.encode(texts, convert_to_tensor=True)
    assert is_low_bit(encoder) and torch.cosine_similarity(vectors, expected).min() > 0.97
    encoder.save(str(tmp_path))
    assert SentenceTransformer(str(tmp_path)).encode(texts, convert_to_tensor=True).equal(vectors)


@pytest.mark.slow(15)
def test_classification_pipeline(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = lowbit_llm.AutoModelForSequenceClassification.from_pretrained(name, load_in_4bit=True)
    model.save_low_bit(tmp_path)
    for source in (model, str(tmp_path)):
        classify = transformers.pipeline(
            "text-classification", source, tokenizer=name, device="cpu"
        )
        labels = [each["label"] for each in classify(["I love it.", "How awful."], batch_size=2)]
        assert labels == ["POSITIVE", "NEGATIVE"] and is_low_bit(classify.model)


@pytest.mark.parametrize(
    "options, format",
    [
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "nf4"),
        ({"load_in_4bit": True}, "int4"),
        ({"load_in_8bit": True}, "int8"),
    ],
)
def test_a_bitsandbytes_config(tmp_path, tokenizer, options, format):
    lowbit_llm.dequantize(low_bit_model()).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**options)
    with pytest.warns(UserWarning, match=f"selects {format}"):
        model = lowbit_llm.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, tokenizer=tokenizer
        )
    formats = {weight.name: weight.format for weight in lowbit_llm.explain(model).weights}
    assert (formats["model.layers.0.mlp.up_proj"], formats["lm_head"]) == (format, "float32")


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.slow(15)
def test_torch_compile_and_the_profiler(optimize):
    model, ids = low_bit_model(options={"optimize_llm": optimize}), random_ids(1, 7)
    with torch.profiler.profile() as profile:
        expected = model(ids).logits
    names = {event.name for event in profile.events()}
    assert "lowbit_llm::linear" in names and ("lowbit_llm::run" in names) == optimize
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not optimize)
    assert relative_error(compiled(ids).logits, expected) < 1e-5


def test_the_operations_pass_torchs_checks():
    packed = low_bit_model().lm_head.parsed().data
    inputs = torch.randn(2, 3, 136, requires_grad=True)
    results = [
        torch.library.opcheck(torch.ops.lowbit_llm.linear, (inputs, packed)),
        torch.library.opcheck(torch.ops.lowbit_llm.embedding, (random_ids(2, 3), packed, 136)),
    ]
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}


def test_importing_prints_nothing_and_loads_no_extra():
    extras = {"peft", "ray", "fastapi", "matplotlib", "gguf", "llguidance"}
    script = f"import sys, lowbit_llm; assert not {extras} & sys.modules.keys()"
    script += "; import gc; assert gc.isenabled()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize("is_enabled, is_frozen", [(True, False), (True, True), (False, False)])
def test_the_collector_is_left_as_it_was_found(is_enabled, is_frozen):
    kept = []
    try:
        gc.enable() if is_enabled else gc.disable()
        gc.freeze() if is_frozen else gc.unfreeze()
        with pytest.raises(ImportError), gc_paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == is_enabled
        assert any(each is kept for each in gc.get_objects()) != is_frozen
    finally:
        gc.unfreeze(), gc.enable()


@pytest.mark.slow(110)
def test_ray_gives_the_same_texts_and_survives_a_killed_worker(
    smol, smol_folder, smol_tokenizer, tmp_path
):
    import ray

    from lowbit_llm.ray_data import generate_dataset

    def kill_one_worker(ids, scores, mark=str(tmp_path / "killed")):
        if ids.shape[1] == 12 and not os.path.exists(mark):
            os.mkdir(mark), os.kill(os.getpid(), signal.SIGKILL)
        return scores

    prompts = [f"Fact number {i} is that" for i in range(12)]
    options = {"max_new_tokens": 8, "do_sample": True, "seed": 3}
    alone = lowbit_llm.generate_many(smol, smol_tokenizer, prompts, progress=False, **options)
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=200_000_000)
    try:
        dataset = ray.data.from_items([{"prompt": p} for p in prompts], override_num_blocks=4)
        options |= {"workers": 2, "batch_size": 3, "logits_processor": [kill_one_worker]}
        rows = generate_dataset(dataset, smol_folder, **options).take_all()
    finally:
        ray.shutdown()
    assert (tmp_path / "killed").exists()
    expected = zip(prompts, (each.text for each in alone), strict=True)
    assert sorted((row["prompt"], row["generated_text"]) for row in rows) == sorted(expected)


def test_one_import_has_every_name(tmp_path, tokenizer):
    from lowbit_llm import AutoConfig, AutoModelForImageClassification, TextStreamer, pipeline

    assert (AutoConfig, TextStreamer) == (transformers.AutoConfig, transformers.TextStreamer)
    assert hasattr(AutoModelForImageClassification, "load_low_bit") and not hasattr(
        lowbit_llm, "Nil"
    )
    float_model().save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    for options, name in (
        ({"load_in_4bit": True}, "int4"),
        ({"model_kwargs": {"load_in_8bit": True}}, "int8"),
        ({}, "float32"),
    ):
        generator = pipeline("text-generation", str(tmp_path), **options)
        assert lowbit_llm.explain(generator.model).weights[1].format == name
        assert generator("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")
