"""Back ends, their probe, and device maps.

torch's lazy device stands in for an accelerator. It cannot view bytes as floats, so the probe
really fails there, and the last back end runs.
"""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from tiny import MIXTURES, float_model, low_bit_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm.devices import operations, probe
from lowbit_llm.devices.torch_ops import TorchOps
from lowbit_llm.formats import FORMATS, reference
from lowbit_llm.formats.panels import random_weight
from lowbit_llm.formats.table import STORED_FORMATS
from lowbit_llm.kernels import threads
from lowbit_llm.kernels.memory import is_file_backed

HAS_GPU = torch.cuda.is_available()
IDS = random_ids(1, 9)
MODULES = {"triton": "triton", "ipex": "intel_extension_for_pytorch", "torch": "torch"}


@pytest.fixture(autouse=True)
def fresh_probe():
    yield
    probe._find.cache_clear()
    probe._warned.clear()


def choose(monkeypatch, backend):
    """Returns the device to test it on."""
    pytest.importorskip(MODULES[backend])
    monkeypatch.setenv("LOWBIT_BACKEND", backend)
    return torch.device("cuda:0" if HAS_GPU and backend != "ipex" else "cpu")


@pytest.mark.parametrize(
    "backend, name",
    # test_triton.py has Triton's other formats.
    [("triton", "int4"), *((each, name) for each in ("ipex", "torch") for name in STORED_FORMATS)],
)
def test_a_back_end_matches_the_reference(monkeypatch, backend, name):
    device = choose(monkeypatch, backend)
    ours = random_weight(STORED_FORMATS[name], 21, 330, ordered=name.startswith("zero"))
    weight = type(ours).parse(ours.data.to(device))
    assert probe.backend_of(weight, require=True).name == backend
    values, ids = reference.decode(ours), torch.tensor([[20, 0], [3, 20]])
    assert relative_error(operations.embedding(weight, ids), values[ids]) < 1e-6
    for tokens in (1, 35):
        inputs = torch.randn(tokens, 330)
        # Triton rounds inputs as the CPU does, up to ties. The others take them in float.
        expected = reference.linear(ours, inputs) if backend == "triton" else inputs @ values.T
        assert relative_error(operations.linear(weight, inputs), expected) < 1e-3


@pytest.mark.parametrize("backend", ["ipex", "torch"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_model_on_a_back_end(monkeypatch, backend, family):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    fields = MIXTURES.get(family, {}) | sizes
    model = low_bit_model(family, **fields)
    # These back ends do not round their inputs.
    expected = lowbit_llm.dequantize(model)(IDS[:, :5]).logits
    device = choose(monkeypatch, backend)
    model = copy.deepcopy(model).to(device)
    assert relative_error(model(IDS[:, :5].to(device)).logits.cpu(), expected) < 0.03
    assert all(layer.fused == (backend != "ipex") for layer in lowbit_llm.explain(model).layers)


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
def test_decoding_can_be_captured_in_a_cuda_graph():
    import transformers

    model, ids = low_bit_model().cuda(), IDS.cuda()
    cache, graph = transformers.StaticCache(model.config, 32), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(ids).logits[:, -1]
        model(ids[:, :7], past_key_values=cache), model(ids[:, 7:8], past_key_values=cache)
        with torch.cuda.graph(graph):
            output = model(ids[:, 8:], past_key_values=cache).logits[:, -1]
        graph.replay()
    assert relative_error(output, expected) < 0.03


@pytest.fixture(scope="module")
def other_device():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy:0")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    low_bit_model().save_low_bit(folder)
    return folder


def load(folder, **options):
    return lowbit_llm.AutoModelForCausalLM.load_low_bit(folder, **options)


def test_to_another_device_and_back_loses_nothing(saved, other_device, monkeypatch):
    # transformers 5.17 asks, and torch has no answer for the stand-in device.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)
    model = load(saved)
    expected, size = model(IDS).logits, model.get_memory_footprint()
    model.to(other_device)
    assert model.get_memory_footprint() == size
    assert relative_error(model(IDS.to(other_device)).logits.cpu(), expected) < 0.03
    assert "it is on lazy" in lowbit_llm.explain(model).layers[0].reason
    assert torch.equal(model.cpu()(IDS).logits, expected)
    with pytest.raises(RuntimeError, match="On lazy:0"):
        load(saved, device_map=other_device, optimize_model="require")


@pytest.mark.parametrize("fault", ["raises", "lies"])
def test_a_failed_probe_falls_back_once_or_raises_at_load(saved, monkeypatch, fault):
    def broken(self, weight, inputs, working=TorchOps.linear):
        if len(inputs) > 1 and fault == "raises":
            raise NotImplementedError("no such kernel")
        return working(self, weight, inputs) * (1 if len(inputs) == 1 else 1.1)

    expected = load(saved)(IDS).logits
    monkeypatch.setattr(TorchOps, "linear", broken)
    monkeypatch.setenv("LOWBIT_BACKEND", "torch")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(saved)
    [message] = [str(each.message) for each in caught if "probe" in str(each.message)]
    assert "many tokens" in message and "The native back end runs" in message
    assert torch.equal(model(IDS).logits, expected)
    with pytest.raises(RuntimeError, match="torch failed its probe"):
        load(saved, optimize_model="require")


@pytest.mark.parametrize("name", STORED_FORMATS)
def test_torchs_operations_stay_on_the_weights_device(name):
    ours = random_weight(STORED_FORMATS[name], 21, 330, ordered=True)
    weight = replace(ours, data=ours.data.to("meta"), input_order=ours.input_order.to("meta"))
    backend, inputs = TorchOps(), torch.empty(2, 330, device="meta")
    assert backend.input_gradient(weight, backend.linear(weight, inputs)).shape == (2, 330)
    assert backend.rows(weight, torch.arange(3, device="meta")).shape == (3, 330)


def test_layers_on_several_devices_and_on_disk(saved, other_device):
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], "cpu")
    device_map |= {"model.layers.0": other_device, "model.layers.1": "disk", "lm_head": "cpu"}
    model, plain = load(saved, device_map=device_map), load(saved)
    assert model.model.layers[0].mlp.up_proj.weight.device == other_device
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    split, whole = (torch.stack(each.generate(IDS, **options).logits) for each in (model, plain))
    assert relative_error(split, whole) < 0.03


def test_what_exceeds_max_memory_goes_to_disk_and_stays_fused(tmp_path, tokenizer):
    float_model().save_pretrained(tmp_path / "float")
    options = {"load_in_4bit": True, "tokenizer": tokenizer, "optimize_model": "require"}
    convert = lowbit_llm.AutoModelForCausalLM.from_pretrained
    expected = convert(tmp_path / "float", **options)(IDS).logits
    options |= {"device_map": "auto", "max_memory": {"cpu": "300KB"}}
    with pytest.raises(ValueError, match="offload_folder"):
        convert(tmp_path / "float", **options)
    model = convert(tmp_path / "float", offload_folder=tmp_path / "offload", **options)
    assert model.hf_device_map["lm_head"] == "disk" and is_file_backed(model.lm_head.parsed().data)
    assert torch.equal(model(IDS).logits, expected)


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("LOWBIT_BACKEND", "abacus")
    with pytest.raises(ValueError, match="LOWBIT_BACKEND=abacus"):
        probe.find_backend(torch.device("cpu"), FORMATS["int4"])


def test_only_torchs_own_guess_is_capped(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)
    monkeypatch.setattr(threads, "_IS_TORCHS_GUESS", True)
    assert threads.thread_count() == 1
    torch.set_num_threads(threads._AT_IMPORT + 1)
    assert threads.thread_count() == threads._AT_IMPORT + 1
