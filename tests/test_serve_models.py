"""Several models and adapters in one server."""

import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import peft
import pytest
import torch
from hosted import hosted, refusal
from tiny import byte_tokenizer, float_model, low_bit_model

import lowbit_llm
from lowbit_llm.cli import ranks
from lowbit_llm.serve import hosting

PROMPT = list(range(40, 70))


def alone(model):
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)
    text = byte_tokenizer().decode(output[0, len(PROMPT) :], skip_special_tokens=True)
    return text.rstrip("\ufffd")  # a reply never ends in half a character


def save_adapter(base, folder, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with three models and an adapter of `a`, and the text of each."""
    folder, texts = tmp_path_factory.mktemp("models"), {}
    for seed, name in enumerate("abc"):
        (model := low_bit_model(seed=seed)).save_low_bit(folder / name)
        texts[name] = alone(model)
    texts["lora"] = alone(save_adapter(low_bit_model(), folder / "lora").base_model.model)
    assert len(set(texts.values())) == 4
    return folder, texts


@pytest.fixture
def texts(saved, monkeypatch):
    monkeypatch.chdir(saved[0])
    return saved[1]


@pytest.fixture
def room_for(saved):
    size = (saved[0] / "a/model.safetensors").stat().st_size
    return lambda models: f"--memory-budget={round((models + 0.5) * size / 1000)}KB"


def ask(http, name, **fields):
    body = {"model": name, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    return http.post("/v1/completions", json=body | fields)


def text_of(http, name):
    reply = ask(http, name).json()
    assert reply["model"] == name
    return reply["choices"][0]["text"]


def loaded(http):
    return [card["id"] for card in http.get("/v1/models").json()["data"] if card["loaded"]]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def test_models_load_on_demand_and_the_least_recently_used_is_freed(texts, room_for):
    with hosted("a", "b", "third=c", room_for(2)) as (http, hosts):
        assert loaded(http) == ["a"]
        assert text_of(http, "b") == texts["b"] and text_of(http, "a") == texts["a"]
        weight = weakref.ref(next(hosts.named("b").host.generator.model.parameters()))
        assert text_of(http, "third") == texts["c"]
        assert loaded(http) == ["a", "third"] and weight() is None
        assert text_of(http, "b") == texts["b"] and loaded(http) == ["b", "third"]
        assert 'lowbit_model_loads_total{model="b"} 2' in http.get("/metrics").text


def test_the_default_budget_keeps_a_small_model_beside_the_largest(texts, saved, monkeypatch):
    size = (saved[0] / "a/model.safetensors").stat().st_size
    monkeypatch.setattr(hosting, "available_bytes", lambda: int(1.9 * size))
    with hosted("a", "lora", "b") as (http, hosts):
        hosts.named("b").nbytes = size // 10
        assert text_of(http, "b") == texts["b"] and loaded(http) == ["a", "b"]
        assert text_of(http, "lora") == texts["lora"] and loaded(http) == ["a", "lora"]


def test_the_model_of_ranks_is_never_unloaded(texts, room_for, monkeypatch):
    """test_ranks.py starts real ranks. Here rank 0 has the whole model."""

    def alone(arguments):
        assert (arguments.model, arguments.ranks) == ("a", 2)
        return nullcontext((low_bit_model(), byte_tokenizer()))

    monkeypatch.setattr(ranks, "generator", alone)
    with hosted("split=a", "b", "c", "--ranks=2", room_for(1)) as (http, _):
        assert [text_of(http, name) for name in "bc"] == [texts["b"], texts["c"]]
        assert loaded(http) == ["split", "c"] and text_of(http, "split") == texts["a"]


def test_only_the_models_of_the_command_line_are_served(texts, saved):
    with hosted("a", "b") as (http, _):
        for name in ("c", str(saved[0] / "c")):
            status, message = refusal(ask(http, name))
            assert status == 404 and "a, b" in message
        assert http.get("/v1/models/c").status_code == 404
        assert ask(http, None).json()["model"] == "a"
        assert refusal(http.post("/v1/embeddings", json={"input": "x"}))[0] == 400
        assert loaded(http) == ["a"]
    with hosted("a") as (http, _):
        assert ask(http, "c").json()["choices"][0]["text"] == texts["a"]


def test_a_model_in_use_stays_and_cannot_keep_another_out(texts, room_for, monkeypatch):
    with hosted("a", "b", room_for(1)) as (http, hosts), ThreadPoolExecutor(4) as pool:
        a, b, may_go_on = *hosts.slots, threading.Event()
        step = a.host.engine.scheduler.step
        monkeypatch.setattr(
            a.host.engine.scheduler, "step", lambda: may_go_on.wait(0.01) and step()
        )
        first = pool.submit(text_of, http, "a")
        wait_until(lambda: a.host.engine.open_jobs)
        others = [pool.submit(text_of, http, "b") for _ in range(2)]
        wait_until(lambda: a.is_leaving and b.waiting == 2)
        late = pool.submit(text_of, http, "a")
        wait_until(lambda: a.waiting)
        assert loaded(http) == ["a"] and len(a.host.engine.open_jobs) == 1
        may_go_on.set()
        assert first.result() == late.result() == texts["a"]
        assert [each.result() for each in others] == [texts["b"]] * 2
        assert 'lowbit_model_loads_total{model="b"} 1' in http.get("/metrics").text


def test_an_adapter_shares_its_bases_weights_and_goes_with_it(texts, room_for):
    with hosted("b", "a", "lora", room_for(1)) as (http, hosts), ThreadPoolExecutor(4) as pool:
        names = ["lora", "a"] * 2
        assert list(pool.map(lambda name: text_of(http, name), names)) == [*map(texts.get, names)]
        assert loaded(http) == ["a", "lora"] and http.get("/v1/models/lora").json()["parent"] == "a"
        base, adapted = (
            {each.data_ptr() for each in slot.host.generator.model.parameters() if each.dim() > 1}
            for slot in hosts.slots[1:]
        )
        assert base < adapted and hosts.named("lora").nbytes < hosts.named("a").nbytes / 4
        assert text_of(http, "b") == texts["b"] and loaded(http) == ["b"]


def test_an_adapter_finds_the_base_that_it_names(texts, tmp_path):
    save_adapter(lowbit_llm.AutoModelForCausalLM.load_low_bit("a"), tmp_path / "own")
    with hosted(tmp_path / "own", "b", "a") as (http, _):
        assert loaded(http) == ["own", "a"]


def test_a_model_that_fails_to_load_harms_no_other(texts, tmp_path):
    broken = shutil.copytree("b", tmp_path / "broken")
    save_adapter(float_model(num_hidden_layers=3), tmp_path / "deeper")
    with hosted("a", tmp_path / "deeper", broken) as (http, _):
        (broken / "model.safetensors").write_bytes(b"cut")
        status, message = refusal(ask(http, "broken"))
        assert status == 503 and "broken did not load" in message
        assert "does not fit" in refusal(ask(http, "deeper"))[1]
        assert text_of(http, "a") == texts["a"]
        shutil.copy("b/model.safetensors", broken)
        assert text_of(http, "broken") == texts["b"]


def test_models_share_one_cache_budget(texts):
    with hosted("a", "b", "--cache-budget=200KB") as (http, hosts):
        for name in "abab":
            assert ask(http, name, prompt=[ord(name)] * 100).status_code == 200
        hosts.worker.call(lambda: None).result()
        idle = [slot.host.engine.scheduler.pool.idle_bytes for slot in hosts.slots]
        assert idle[0] == 0 and 100_000 < idle[1] <= 200_000


@pytest.mark.parametrize(
    "words, message",
    [
        (["a", "a=b"], "Two models are called a"),
        (["a", "./missing"], "no such folder or file"),
        (["a", "missing.gguf"], "no such folder or file"),
        (["a", "b", "--memory-budget=1KB"], "a needs about"),
        (["a", "--prompt-cache-size=1GB"], "Add --prompt-cache"),
        (["a", "--prompt-cache=a/config.json"], "Choose another folder"),
        (["a", "--ranks=2", "--prompt-cache=cache"], "cannot go with --ranks"),
        (["a", "lora", "--ranks=2"], "cannot share the split model"),
    ],
)
def test_a_bad_command_line_is_refused_at_the_start(texts, words, message):
    with pytest.raises((OSError, ValueError), match=message), hosted(*words):
        pass
