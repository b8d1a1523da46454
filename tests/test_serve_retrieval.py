"""/v1/embeddings and /v1/rerank give what sentence-transformers gives in float."""

import base64
import copy

import numpy as np
import openai
import pytest
import torch
import transformers
from hosted import hosted, refusal
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tiny import VOCABULARY, byte_tokenizer, float_model

from lowbit_llm import cli
from lowbit_llm.nn.packed_module import is_low_bit
from lowbit_llm.serve import retriever
from lowbit_llm.serve.routes import retrieval

TEXTS = [
    "A cat.",
    "Stocks fell on Monday, and rose again.",
    "世界第一高峰",
    "http://localhost/a.png",
]
PROMPTS = {"query": "Q: ", "passage": "The text: ", "title": "# "}
LIMIT = 60


def save_encoder(folder, kind=transformers.BertModel, **fields):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.2, **sizes, **fields
    )
    return save_with_tokenizer(kind(config), folder)


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template, tokenizer.model_max_length = None, LIMIT
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrievers")
    torch.manual_seed(0)
    encoder = save_encoder(folder / "plain")
    decoder = save_with_tokenizer(float_model("qwen3"), folder / "causal")
    for name, source, rest in [
        ("cls", encoder, [modules.Pooling(64, "cls"), modules.Dense(64, 24), modules.Normalize()]),
        ("mean", encoder, [modules.Pooling(64, "mean", include_prompt=False)]),
        ("last", decoder, [modules.Pooling(136, "lasttoken"), modules.Normalize()]),
    ]:
        default = "title" if name == "mean" else None
        parts = [modules.Transformer(source), *rest]
        pipeline = SentenceTransformer(modules=parts, prompts=PROMPTS, default_prompt_name=default)
        pipeline.save(str(folder / name), create_model_card=False)
    save_encoder(folder / "cross", transformers.BertForSequenceClassification, num_labels=1)
    judge = CrossEncoder(
        modules=[
            modules.Transformer(decoder, transformer_task="text-generation"),
            LogitScore(true_token_id=1, false_token_id=2),
        ]
    )
    judge.save(str(folder / "judge"), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    names = "cls", "mean", "last", "plain", "cross", "judge"
    with hosted(*(folder / name for name in names)) as both:
        yield both


@pytest.fixture
def http(server):
    return server[0]


def post(http, model="cls", **fields):
    return http.post("/v1/embeddings", json={"model": model, "input": TEXTS} | fields)


def vectors(http, model="cls", **fields):
    return np.array([each["embedding"] for each in post(http, model, **fields).json()["data"]])


def assert_close(actual, expected):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert actual.shape == expected.shape and errors.max() < 0.06


@pytest.mark.parametrize("name", ["cls", "mean", "last", "plain"])
def test_modules_pooling_and_prompts_are_the_folders(server, folder, name, monkeypatch):
    monkeypatch.setattr(retriever, "_BATCH_TOKENS", 24)
    (http, hosts), in_float = server, SentenceTransformer(str(folder / name), local_files_only=True)
    assert_close(vectors(http, name), in_float.encode(TEXTS))
    assert is_low_bit(*hosts.named(name).host.modules)
    for field, prompt in [
        ({"input_type": "query"}, "query"),
        ({"input_type": "search_document"}, "passage"),
        ({"prompt_name": "title"}, "title"),
    ] * (name != "plain"):
        assert_close(vectors(http, name, **field), in_float.encode(TEXTS, prompt_name=prompt))


def test_base64_token_ids_and_dimensions(http):
    expected, ids = vectors(http), byte_tokenizer()(TEXTS).input_ids
    client = openai.OpenAI(base_url="http://testserver/v1", api_key="-", http_client=http)
    reply = client.embeddings.create(model="cls", input=TEXTS)
    assert np.array_equal([each.embedding for each in reply.data], expected)
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    first = post(http, encoding_format="base64").json()["data"][0]["embedding"]
    assert np.array_equal(np.frombuffer(base64.b64decode(first), "<f4"), expected[0])
    assert_close(vectors(http, input=ids), expected)
    assert np.array_equal(vectors(http, input=ids[1]), vectors(http, input=TEXTS[1]))
    cut = expected[:, :5] / np.linalg.norm(expected[:, :5], axis=1, keepdims=True)
    assert np.allclose(vectors(http, dimensions=5), cut, atol=1e-6)
    assert np.array_equal(vectors(http, "mean", dimensions=5), vectors(http, "mean")[:, :5])


def test_a_long_input_is_cut_and_named_or_refused(http):
    texts = ["x" * LIMIT, "x" * (LIMIT + 1), "x"]
    for given in (texts, byte_tokenizer()(texts).input_ids):
        reply = post(http, input=given).json()
        assert reply["truncated"] == [1] and reply["usage"]["total_tokens"] == 2 * LIMIT + 1
        assert "input[1] has more" in refusal(post(http, input=given, truncate=False))[1]


@pytest.mark.parametrize("name", ["cross", "judge"])
def test_rerank(http, folder, name):
    in_float = CrossEncoder(str(folder / name), local_files_only=True)
    expected = in_float.predict([("Cats?", text) for text in TEXTS])
    body = {"model": name, "query": "Cats?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    results = http.post("/v1/rerank", json=body).json()["results"]
    scores, order = ([each[key] for each in results] for key in ("relevance_score", "index"))
    assert scores == sorted(scores, reverse=True) and sorted(order) == [0, 1, 2, 3]
    assert np.abs(scores - expected[order]).max() < 0.1 * np.ptp(expected)
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in order]
    short = http.post("/v2/rerank", json=body | {"top_n": 1, "return_documents": False}).json()
    assert short["results"] == [{"index": order[0], "relevance_score": scores[0]}]
    assert http.post("/rerank", json=body | {"documents": []}).json()["results"] == []


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "input[1] has no tokens"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": ["a"] * 2049}, "may have 2048"),
        ({"input": "a" * 2_000_001}, "characters"),
        ({"input": ["a" * 50] * 5}, "may have 200"),
        ({"input": [5, 10**30]}, "check_embedding_ctx_length"),
        ({"input": [5], "input_type": "query"}, "no prompt"),
        ({"dimensions": 25}, "24 dimensions"),
        ({"prompt_name": "other"}, "title"),
        ({"model": "cross"}, "a model for reranking"),
    ],
)
def test_refusals(http, monkeypatch, fields, words):
    monkeypatch.setattr(retrieval, "MOST_TOKENS", 200)
    status, message = refusal(post(http, **fields))
    assert status == 400 and words in message


def test_an_address_stays_text_for_a_model_that_takes_images(server, monkeypatch):
    http, hosts = server
    expected, [pipeline] = vectors(http), hosts.named("cls").host.modules
    monkeypatch.setattr(hosts.named("cls").host, "_takes_media", True)
    monkeypatch.setattr(pipeline[0].input_formatter, "supported_modalities", ["text", "image"])
    assert np.array_equal(vectors(http), expected)


def test_convert_keeps_the_modules(http, folder, tmp_path):
    assert cli.main(["convert", str(folder / "cls"), str(tmp_path), "--format=int8"]) == 0
    with hosted(tmp_path) as (converted, _):
        assert_close(vectors(converted, "any"), vectors(http))
        assert refusal(converted.post("/v1/completions", json={"prompt": "a"}))[0] == 400


def test_a_classifier_is_no_reranker(tmp_path):
    save_encoder(tmp_path, transformers.BertForSequenceClassification, num_labels=3)
    with pytest.raises(ValueError, match="3 labels"), hosted(tmp_path):
        pass
