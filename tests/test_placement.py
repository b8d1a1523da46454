"""Plans of memory, and mixtures whose experts stay on the CPU, on a stand-in device."""

import copy
import types

import pytest
import stand_in
import torch
from interpreted import HAS_GPU, triton_device
from test_executors import IDS, device, generated  # noqa: F401
from tiny import byte_tokenizer, last_call_was_fused, low_bit_model, relative_error

import lowbit_llm
from lowbit_llm.batching.cache_pool import CachePool
from lowbit_llm.cli import main
from lowbit_llm.executors import expert_cache, hybrid
from lowbit_llm.executors.expert_cache import Offload, expert_caches, set_offload
from lowbit_llm.loading.memory_needs import Needs, Stack, size_of
from lowbit_llm.loading.memory_plan import Budget, choose_device_map
from lowbit_llm.loading.placement import place
from lowbit_llm.nn.stacks import PackedStacks
from lowbit_llm.quantize.request import Placement

PROMPT = IDS[:, :4]
MANY = {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
MANY |= {"max_position_embeddings": 256}


@pytest.fixture
def gpu(device, monkeypatch):  # noqa: F811
    """It has `free` bytes, whatever it holds."""
    gpu, module = types.SimpleNamespace(device=device, free=10**9), torch.get_device_module(device)
    monkeypatch.setattr(module, "mem_get_info", lambda _: (gpu.free, 10**9), raising=False)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(module, name, lambda _: 0, raising=False)
    return gpu


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    low_bit_model("qwen3_moe", **MANY).save_low_bit(folder := tmp_path_factory.mktemp("mixture"))
    return folder


def load(folder, **options):
    return lowbit_llm.AutoModelForCausalLM.load_low_bit(folder, **options)


def room_for(model, share_of_experts):
    needs = Needs(model)
    stacks = [stack for layer in needs.layers for stack in layer.stacks]
    buffers = needs.buffer_bytes(512, stacks if share_of_experts < 1 else ())
    fixed = buffers + sum(layer.cache_bytes for layer in needs.layers)
    left_out = (1 - share_of_experts) * sum(stack.nbytes for stack in stacks)
    return int(fixed + size_of(needs.tensors) - left_out)


def offloaded(model, target, share=0.5):
    """The device caches that share of the experts."""
    stacks = {name: each for name, each in model.named_modules() if isinstance(each, PackedStacks)}
    place(model, Placement({"": target} | dict.fromkeys(stacks, "cpu")))
    for module in stacks.values():
        set_offload(module, Offload(int(share * Stack("", module).count)))
    return model


def devices_of(model):
    return {each.device.type for each in model.parameters()}


def kinds_of_ops(model):
    plan = model.model.fusion_plan()
    return [type(op).__name__ for op in plan.segments[len(plan.layers) - 1].ops]


@pytest.mark.parametrize(
    ("family", "meanwhile"),
    [
        ("qwen3_5_moe_text", "GatedMlp"),
        ("deepseek_v3", "GatedMlp"),
        pytest.param("gemma4_text", "GatedMlp", marks=pytest.mark.slow(2)),
        ("llama4_text", "GatedMlp"),
        ("nemotron_h", "Project"),
        ("gpt_oss", "ExpertSlots"),
    ],
)
def test_a_mixture_with_experts_on_both_sides_gives_the_cpus_logits(gpu, family, meanwhile):
    model = low_bit_model(family)
    expected = model(PROMPT).logits
    assert relative_error(offloaded(model, gpu.device)(PROMPT).logits, expected) < 0.02
    counts = lowbit_llm.explain(model).expert_cache
    assert all(last_call_was_fused(model)) and counts.hits and counts.on_cpu
    kinds = kinds_of_ops(model)
    assert meanwhile in kinds[kinds.index("SendRouting") : kinds.index("FillMisses")]


@pytest.mark.slow(30)
def test_with_triton_the_logits_do_not_depend_on_the_placement(monkeypatch):
    small = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = low_bit_model("qwen2_moe", **small)
    with triton_device(monkeypatch) as target:
        target = target if HAS_GPU else stand_in.device()
        expected = generated(copy.deepcopy(model).to(target), PROMPT)
        for share in (0, 0.5):
            hybrid_model = offloaded(copy.deepcopy(model), target, share)
            assert torch.equal(generated(hybrid_model, PROMPT), expected)
            report = lowbit_llm.explain(hybrid_model)
            assert report.expert_cache.on_cpu and bool(report.expert_cache.hits) == bool(share)
            assert report.layers[0].runs_on.startswith(f"in Triton on {target}; experts")


def test_the_cpu_waits_only_for_its_inputs_and_then_works_beside_the_device(gpu, monkeypatch):
    """The stand-in gets a stream, whose copies to the host arrive only when they are waited for."""
    model, log, pending = low_bit_model("deepseek_v3"), [], []
    expected = offloaded(copy.deepcopy(model), gpu.device)(PROMPT).logits

    def pinned(*shape, dtype, pinned):
        assert pinned
        pending[:] = [torch.empty(shape, dtype=dtype)]
        return pending[0]

    def record_event():
        on_host, values = pending[0], pending[0].clone()
        on_host.fill_(torch.nan)
        log.append("record")
        return types.SimpleNamespace(
            synchronize=lambda: (log.append("wait"), on_host.copy_(values), stand_in.calls.clear())
        )

    def run_on_cpu(*arguments, honest=expert_cache.ExpertCache.run_on_cpu):
        assert not stand_in.calls["copy to the host"]
        log.append("cpu")
        honest(*arguments)

    def run_as_twin(op, *arguments, honest=lowbit_llm.executors.device_program.run_as_twin):
        log.append(type(op).__name__)
        honest(op, *arguments)

    stream = types.SimpleNamespace(record_event=record_event)
    module = torch.get_device_module(gpu.device)
    monkeypatch.setattr(module, "current_stream", lambda _: stream, raising=False)
    monkeypatch.setattr(hybrid, "_host_tensor", pinned)
    monkeypatch.setattr(expert_cache.ExpertCache, "run_on_cpu", run_on_cpu)
    monkeypatch.setattr(lowbit_llm.executors.device_program, "run_as_twin", run_as_twin)
    assert torch.equal(offloaded(model, gpu.device)(PROMPT).logits, expected)
    last = log[len(log) - log[::-1].index("record") :]
    assert last[:5] == ["ExpertSlots", "GatedMlp", "wait", "cpu", "Combine"]


def test_a_budget_gives_a_hybrid_that_fits_generates_saves_and_moves(gpu, saved, tmp_path):
    plain = load(saved)
    expected, budget = generated(plain, PROMPT), room_for(plain, 0.252)
    options = {"device_map": "auto", "max_memory": {gpu.device: budget}}
    model = load(saved, **options)
    assert model.device == gpu.device and model.hf_device_map["model.layers.1.mlp.experts"] == "cpu"
    assert relative_error(generated(model, PROMPT), expected) < 0.02
    report = lowbit_llm.explain(model)
    cache = report.expert_cache
    assert (cache.cached, cache.experts) == (32, 128) and 0 < cache.hit_rate < 1
    assert f"{gpu.device}; experts on the CPU, 16 of 64 cached" in repr(report)
    assert f"hit rate {cache.hit_rate:.0%}" in repr(report)
    needs = Needs(plain)
    used = dict(report.devices)[str(gpu.device)] + cache.nbytes + CachePool(model, None).budget
    assert 0.99 * budget < used + needs.buffer_bytes(512, needs.layers[0].stacks) <= budget

    # A hook makes a layer run its own forward, and a new plan keeps the cache.
    caches = expert_caches(model)
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
        assert relative_error(model(PROMPT).logits[:, -1], expected[0]) < 0.03
    assert model.float() is model and model(PROMPT) and expert_caches(model) == caches

    with pytest.warns(UserWarning, match="offloaded"):
        model.save_low_bit(tmp_path)
    assert torch.equal(generated(load(tmp_path), PROMPT), expected)
    for moved, target in ((load(saved, **options), gpu.device), (model, torch.device("cpu"))):
        moved.to(target)
        assert devices_of(moved) == {target.type} and not hasattr(moved, "hf_device_map")
        assert not any(each._forward_pre_hooks for each in moved.modules())
        assert lowbit_llm.explain(moved).expert_cache is None
    assert torch.equal(generated(moved, PROMPT), expected)


@pytest.mark.slow(2)
def test_chats_batches_and_drafts_work_on_a_hybrid(gpu, cheap_drafts):
    model, tokenizer = low_bit_model("qwen3_moe", num_hidden_layers=1), byte_tokenizer()
    options = {"max_new_tokens": 3, "do_sample": False}

    def texts(draft):
        many = lowbit_llm.generate_many(model, tokenizer, ["a", "bc"], progress=False, **options)
        drafted = model.generate(PROMPT, assistant_model=draft, lookahead=2, **options)
        reply, _ = model.chat(tokenizer, "d", **options)
        return [each.text for each in many], drafted.tolist(), reply

    expected = texts(draft := copy.deepcopy(model))
    offloaded(model, gpu.device)
    assert texts(draft) == expected and lowbit_llm.explain(model).expert_cache.hits


def test_a_model_that_fits_goes_whole_and_one_that_does_not_is_split(gpu):
    model = low_bit_model(max_position_embeddings=256)
    expected, whole = model(PROMPT).logits, room_for(model, 1)
    place(fits := copy.deepcopy(model), Placement("auto", {gpu.device: whole}))
    assert devices_of(fits) == {gpu.device.type} and not hasattr(fits, "hf_device_map")

    gpu.free = whole  # of which some is held back, whatever was asked for
    with pytest.warns(UserWarning, match=r"stays on the CPU: .* has [\d.]+ MB .* Buffers take"):
        place(model, Placement("auto", {gpu.device: "1 GB"}))
    assert devices_of(model) == {"cpu"}

    gpu.free = 10**9
    place(model, Placement("auto", {gpu.device: whole - 1}))
    assert model.hf_device_map == {"": gpu.device, "model.layers.1": "cpu"}
    assert relative_error(model(PROMPT).logits, expected) < 0.02 and all(last_call_was_fused(model))


def test_plans_for_two_gpus():
    first, second = (torch.device("cuda", index) for index in range(2))
    model = low_bit_model("qwen3_moe", **MANY)
    needs, whole, dense = Needs(model), room_for(model, 1), room_for(model, 0)
    experts = [f"model.layers.{index}.mlp.experts" for index in range(2)]

    def plan(strategy, *sizes, **others):
        budget = Budget(dict(zip((first, second), sizes, strict=False)), **others)
        return choose_device_map(needs, budget, strategy)

    assert plan("auto", whole, whole) == plan("sequential", whole, whole) == {"": first}
    assert plan("balanced", whole, whole) == {"": first, "model.layers.1": second}
    assert plan("balanced_low_0", whole, whole)["model.layers.0"] == second
    assert plan("auto", dense, 0) == {"": first} | dict.fromkeys(experts, "cpu")
    assert plan("auto", 1, dense) == {"": second} | dict.fromkeys(experts, "cpu")
    assert plan("auto", dense - 1) == {"": first, "model.layers.1": "cpu", experts[0]: "cpu"}
    assert plan("auto", dense, kv_cache=whole // 500) != plan("auto", dense, kv_cache=whole // 50)
    on_host = plan("auto", dense, cpu=needs.layers[0].stacks[0].nbytes)
    assert [on_host[name] for name in experts] == ["cpu", "disk"]


def test_too_little_memory_is_refused_with_the_figures_before_any_weight_moves(gpu, saved):
    model = load(saved)
    size, expected = size_of(Needs(model).tensors), model(PROMPT).logits
    gpu.free = Needs(model).buffer_bytes(512) + size - 1
    message = rf"has {gpu.free / 1e6:.1f} MB free, and needs {size / 1e6:.1f} MB for weights"
    with pytest.raises(MemoryError, match=message):
        model.to(gpu.device)
    with pytest.raises(MemoryError, match=message):
        place(model, Placement({"model": gpu.device, "lm_head": gpu.device}))
    assert devices_of(model) == {"cpu"} and torch.equal(model(PROMPT).logits, expected)
    gpu.free += 1
    assert devices_of(model.to(gpu.device)) == {gpu.device.type}
    with pytest.raises(ValueError, match="verify runs on the CPU"):
        lowbit_llm.verify(model)


@pytest.mark.parametrize(
    ("max_memory", "message"),
    [
        ({"cuda:99": "8GB"}, "cannot use the device 'cuda:99'"),
        ({"gpu": "8GB"}, "cannot use the device 'gpu'"),
        ({"cpu": "much"}, r"max_memory\['cpu'\] must be bytes or a size"),
        ({0: -1}, r"max_memory\[0\] must be"),
    ],
)
def test_a_bad_budget_is_named(saved, max_memory, message):
    with pytest.raises(ValueError, match=message):
        load(saved, device_map="auto", max_memory=max_memory)


def test_a_gpu_without_a_budget_is_left_out(saved):
    model = load(saved, device_map="auto", max_memory={0: "0GiB", 1: 0, "cpu": "1GiB"})
    assert devices_of(model) == {"cpu"}


@pytest.mark.slow(2)
def test_the_commands_take_a_device_and_a_budget(gpu, saved, monkeypatch, capsys):
    command = ["generate", str(saved), "a", "--raw", "--max-new-tokens", "1"]
    monkeypatch.setattr("lowbit_llm.cli.piped.read_piped", lambda wait: "")
    budget = f"{room_for(load(saved), 0.3) // 1000}KB"
    brief = ["--prompt-tokens=1", "--new-tokens=2", "--rounds=1"]
    assert (
        main(["bench", str(saved), *brief, f"--device={gpu.device}", "--gpu-memory", budget]) == 0
    )
    printed = capsys.readouterr().out
    assert printed.startswith(str(gpu.device)) and "expert cache: 38 of 128 experts" in printed
    assert main([*command, "--device", str(gpu.device)]) == 0
    gpu.free = 1000
    assert main([*command, "--device", str(gpu.device)]) == 1
    assert "--device auto" in capsys.readouterr().err
    assert main([*command, "--device", "cpu", "--gpu-memory", budget]) == 1
    assert "needs a GPU" in capsys.readouterr().err
