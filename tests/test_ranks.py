"""Models that are split over ranks. The functions that take `rank` run in the forked ranks."""

import ctypes
import functools
import json
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import peft
import psutil
import pytest
import torch
from forked_ranks import ForkedRanks
from hybrids import save_with_mtp
from tiny import byte_tokenizer, logits_in_chunks, low_bit_model, random_ids
from tiny_families import KINDS
from tiny_vision import parts, picture, vision_model

from lowbit_llm import AutoModelForCausalLM, Chat, generate_many
from lowbit_llm.formats import PackedWeight
from lowbit_llm.generation.draft_length import DraftPrice
from lowbit_llm.generation.runtime import runtime_of
from lowbit_llm.kernels.experts import padded_rows
from lowbit_llm.models.text_model import fused_text_model
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ranks import following
from lowbit_llm.ranks.columns import head_share
from lowbit_llm.ranks.rendezvous import RankError
from lowbit_llm.ranks.tp_plan import split_loaded
from lowbit_llm.ranks.transports import BOARD_BYTES
from lowbit_llm.ranks.world import World

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and protects memory")

IDS = random_ids(1, 45)
GREEDY = {"do_sample": False, "eos_token_id": None}
PRINTABLE = {"suppress_tokens": list(range(94, 264))}
# Heads, rows and experts that two, three and four ranks do not divide evenly.
SAVED = {
    "llama": {"hidden_size": 138, "num_attention_heads": 6, "num_key_value_heads": 3},
    "qwen3_5_text": {},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3},
}
OTHERS = [*KINDS[1:], "qwen3_next", "gpt_oss", "granitemoehybrid", "minimax_m2", "mistral4"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SAVED}
    for name, folder in folders.items():
        low_bit_model(name, **SAVED[name]).save_low_bit(folder)
    return folders


@pytest.fixture(scope="module")
def forked(saved):
    """They are forked after the conversions, which they then need not repeat."""
    for name in OTHERS:
        low_bit_model(name)
    vision_model("gemma3")
    with ExitStack() as stack:
        yield functools.cache(lambda count: stack.enter_context(ForkedRanks(count)))


@contextmanager
def draft_price(price):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftPrice, "of", lambda self, streams: price)
        patch.setattr(DraftPrice, "record", lambda *_: None)
        yield patch


def load(rank, folder, **options):
    """Rank None is a process by itself."""
    return AutoModelForCausalLM.from_pretrained(
        folder, **options, **{} if rank is None else {"tp_plan": "auto"}
    )


def split(rank, model):
    if rank is not None:
        split_loaded(model, World(rank, int(os.environ["WORLD_SIZE"])))
    return model


def assert_same(found, expected):
    for own, wanted in zip(found, expected, strict=True):
        assert torch.equal(own, wanted) if torch.is_tensor(wanted) else own == wanted


def assert_as_one_process(ranks, function, *arguments):
    expected = function(None, *arguments)
    for found in ranks.results(function, *arguments):
        assert_same(found, expected)


def generated_logits(model, ids, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(ids, max_new_tokens=3, **GREEDY | options).logits)


def all_logits(model):
    return [logits_in_chunks(model, IDS, [40, 1, 4]), generated_logits(model, IDS)]


def logits_of_saved(rank, folder, over_sockets=False):
    if over_sockets and rank is not None:
        os.environ["LOCAL_WORLD_SIZE"] = "1"
    torch.set_num_threads(2 if rank == 1 else 1)
    model, mask = load(rank, folder), torch.ones(2, 45, dtype=torch.long)
    torch.set_num_threads(1 if over_sockets else torch.get_num_threads())
    assert rank is None or runtime_of(model).ranks.world.shares_memory != over_sockets
    mask[0, :7] = 0
    found = [*all_logits(model), generated_logits(model, random_ids(2, 45), attention_mask=mask)]
    torch.set_num_threads(1)
    return found


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("name", SAVED)
def test_ranks_give_the_bits_of_one_process(forked, saved, count, name):
    assert_as_one_process(forked(count), logits_of_saved, saved[name])


def test_ranks_on_several_machines_give_them_too(forked, saved):
    assert_as_one_process(forked(3), logits_of_saved, saved["qwen3_moe"], True)


def logits_of_family(rank, name):
    return all_logits(split(rank, low_bit_model(name)))


@pytest.mark.parametrize("name", OTHERS)
def test_every_kind_of_layer_is_split(forked, name):
    assert_as_one_process(forked(3), logits_of_family, name)


@pytest.mark.parametrize("ranks", range(2, 10))
def test_all_heads_are_shared_out_in_equal_numbers(ranks):
    for groups, size in [(groups, size) for groups in range(1, 10) for size in range(1, 8)]:
        shares = [head_share(groups, size, rank, ranks) for rank in range(ranks)]
        assert {head for _, heads in shares for head in heads} == set(range(groups * size))
        assert len({(len(kv_heads), len(heads)) for kv_heads, heads in shares}) == 1
        assert all({head // size for head in heads} == set(kv) for kv, heads in shares)


def more_than_a_board(rank, over_sockets):
    os.environ["LOCAL_WORLD_SIZE"] = "1" if over_sockets else "2"
    model = split(rank, low_bit_model("gemma2"))
    rows = torch.randn(BOARD_BYTES // 1000, 136, generator=torch.Generator().manual_seed(0))
    messages = [bytes([7, 8, 9]) * (BOARD_BYTES // 2), b"short"]
    ranks = runtime_of(model).ranks
    return [model.lm_head(rows), not ranks or ranks.world.exchange("", messages[rank]) == messages]


@pytest.mark.parametrize("over_sockets", [False, True])
def test_what_does_not_fit_the_board_takes_several_rounds(forked, over_sockets, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "")
    assert_as_one_process(forked(2), more_than_a_board, over_sockets)


def texts(rank, folder, path):
    """Other ranks than 0 have other seeds and clocks, and would stop at other tokens."""
    model, tokenizer, calls = load(rank, folder), byte_tokenizer(), iter(range(1000))
    torch.manual_seed(rank or 0)
    sampling = {"do_sample": True, "max_new_tokens": 10, **PRINTABLE}
    stop = [lambda ids, _: torch.tensor([next(calls) >= (2 if rank else 5)])]
    with draft_price(100.0 if rank else 0.01):
        repeated = torch.tensor([[5, 5, 6, 6, 5] * 4])
        options = {"suppress_tokens": list({*range(264)} - {5, 6}), "return_dict_in_generate": True}
        drafted = model.generate(repeated, **sampling | options)
        assert drafted.speculation.drafted
        chat = Chat(model, tokenizer, **sampling)
        found = [drafted.sequences, chat.send("Hello"), chat.send("And?"), chat.regenerate()]
        found += [model.generate(IDS, num_beams=2, **sampling)]
        found += [model.generate(IDS, stopping_criteria=stop, **sampling)]
        replies = generate_many(
            model, tokenizer, ["ab" * 40, "ab" * 45, "c"], progress=False, **sampling
        )
    chat.save(path / f"{rank}.chat")
    found += [Chat.load(path / f"{rank}.chat", model, tokenizer).send("More?", do_sample=False)]
    return found + [reply.token_ids for reply in replies]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_all_ranks_get_the_texts_of_rank_0(forked, saved, tmp_path, name):
    assert_as_one_process(forked(2), texts, saved[name], tmp_path)
    assert_as_one_process(forked(2), continued_chats, saved[name], tmp_path)


def continued_chats(rank, folder, path):
    model = load(rank, folder)
    chats = [Chat.load(path / f"{each}.chat", model, byte_tokenizer()) for each in (None, 1)]
    return [chat.send("More?", do_sample=False) for chat in chats]


def with_lora(rank, folder, seeds):
    model = load(rank, folder)
    torch.manual_seed(seeds[rank or 0])
    config = peft.LoraConfig(r=5, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # in float16, the other rows then keep only a few bits
            parameter.data[0] *= 1e5
    return all_logits(model)


def test_an_adapter_is_split_and_must_be_the_same(forked, saved):
    assert_as_one_process(forked(2), with_lora, saved["llama"], [0, 0])
    for error in forked(2).outcomes(with_lora, saved["llama"], [0, 1]):
        assert isinstance(error, ValueError) and "adapters" in str(error)


@torch.no_grad()
def outputs_by_layer(rank, folder):
    model = load(rank, folder)
    states = model(IDS, output_hidden_states=True).hidden_states
    model.set_attn_implementation("eager")
    attentions = model(IDS, output_attentions=True).attentions
    return [*states, [each.shape for each in attentions]]


def test_hidden_states_and_attention_weights_are_whole(forked, saved):
    assert_as_one_process(forked(2), outputs_by_layer, saved["llama"])


def weight_ranges(model):
    """The addresses of the packed rows that the model's program multiplies by."""

    def addresses(weight, first=0, end=None):
        panels = weight.panels[first // 16 : end and end // 16]
        return range(panels.data_ptr(), panels.data_ptr() + panels.nbytes)

    segments = fused_text_model(model).programs[True, True].segments
    for op in (op for segment in segments for op in segment.ops):
        if isinstance(op, ops.Project):
            yield from (addresses(each.weight) for each in op.weights)
        elif isinstance(op, ops.RoutedExperts):
            experts = op.experts
            for stack, rows in ((experts.gate_up, experts.wide_rows), (experts.down, 136)):
                rows = padded_rows(rows)
                yield addresses(stack.weight, op.share.first * rows, op.share.end * rows)


def shares_read(rank, folder):
    """With the rest of the packed rows made unreadable."""
    model = load(rank, folder)
    own, others, total = list(weight_ranges(model)), [], 0
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.int8 and "embed" not in name:
            panels = PackedWeight.of(parameter).panels
            first, total = panels.data_ptr(), total + panels.nbytes
            pages = range(first + -first % mmap.PAGESIZE, first + panels.nbytes, mmap.PAGESIZE)[:-1]
            others += [
                page
                for page in pages
                if not any(each.start < page + mmap.PAGESIZE and page < each.stop for each in own)
            ]

    def protect(access):
        for page in others:
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, access)

    protect(0)
    all_logits(model)
    Chat(model, byte_tokenizer(), max_new_tokens=2).send("Hello")
    generate_many(model, byte_tokenizer(), ["a", "b"], max_new_tokens=2, progress=False)
    protect(mmap.PROT_READ | mmap.PROT_WRITE)
    plan = model.model.fusion_plan()
    gathers = [sum(isinstance(op, ops.Gather) for op in each.ops) for each in plan.program.segments]
    kv_heads = [spec.kv_heads for spec in plan.layout.pools]
    return sum(map(len, own)) / total, len(others) * mmap.PAGESIZE / total, kv_heads, gathers


@pytest.mark.parametrize("name, gathers", [("qwen3_5_text", 4), ("qwen3_moe", 2)])
def test_a_rank_reads_only_its_share_and_exchanges_seldom(forked, saved, name, gathers):
    found = forked(2).results(shares_read, saved[name])
    assert 1 <= sum(read for read, *_ in found) < 1.03
    for read, unreadable, *rest in found:
        assert read < 0.57 and unreadable > 0.2 and rest == [[1], [gathers] * 2]


def replies(model, tokenizer):
    """Prompts that share a part of a page, and drafts that are taken back."""
    prompts = ["ab" * 40, "ab" * 45 + "?", "ab" * 20 + "c" * 30, "c"]
    options = {"max_new_tokens": 12, "seed": 1, "do_sample": True, "progress": False}
    options["suppress_tokens"] = list({*range(264)} - {*tokenizer.encode("ab")})
    done = generate_many(model, tokenizer, prompts, max_streams=2, **options)
    assert any(each.cached_tokens for each in done)
    assert any(each.speculation.accepted < each.speculation.drafted for each in done)
    seen = []
    listener = [lambda ids, scores: seen.append(scores[0, :94].clone()) or scores]
    chat = Chat(model, tokenizer, max_new_tokens=2, logits_processor=listener, **PRINTABLE)
    chat.send("x" * 70), chat.send("y"), chat.regenerate()
    return [[each.token_ids for each in done], torch.stack(seen), *all_logits(model)]


def with_mtp(model, tokenizer):
    output = model.generate(
        IDS, use_mtp=True, max_new_tokens=8, return_dict_in_generate=True, **GREEDY
    )
    assert output.speculation.drafted
    return [output.sequences, output.speculation.accepted]


def about_an_image(model, processor):
    seen = []
    listener = [lambda ids, scores: seen.append(scores[0, :94].clone()) or scores]
    chat = Chat(model, processor, max_new_tokens=2, logits_processor=listener, **PRINTABLE)
    chat.send(parts("Look:", picture(0), "what is it?"))
    return seen


def led(rank, work, source):
    """Rank 0 alone does the work. The others say what they still hold after it."""
    if isinstance(source, Path):
        model, tokenizer = load(rank, source), byte_tokenizer()
    else:
        model, tokenizer = vision_model(source)
        split(rank, model)
    with draft_price(0.01) as patch:
        if rank is None:
            return work(model, tokenizer)
        if rank == 0:
            with following.leading(model, lambda: None):
                return work(model, tokenizer)
        follower = following._Follower(model)
        patch.setattr(following, "_Follower", lambda _: follower)
        following.follow(model)
        return len(follower.held)


@pytest.mark.parametrize(
    "work, name",
    [(replies, "llama"), (replies, "qwen3_5_text"), (with_mtp, None), (about_an_image, "gemma3")],
)
def test_ranks_follow_the_steps_of_rank_0(forked, saved, tmp_path, tokenizer, work, name):
    if name is None:
        save_with_mtp("qwen3_5_text", tmp_path / "float", tokenizer)
        load(None, tmp_path / "float", load_in_low_bit="sym_int8").save_low_bit(tmp_path / "saved")
    source = saved.get(name) or name or tmp_path / "saved"
    found, *held = forked(3).results(led, work, source)
    assert_same(found, led(None, work, source))
    assert not any(held)


def load_differing(rank, folders, options):
    load(rank, folders[rank], **options[rank])


@pytest.mark.parametrize(
    "options, words",
    [
        (None, "different checkpoints"),
        ({"kv_cache": "int8"}, "different kv_cache"),
        ({"rms_norm_eps": 0.1}, "different configs"),
    ],
)
def test_ranks_that_load_something_else_are_refused(forked, saved, tmp_path, options, words):
    folder = saved["llama"] if options else tmp_path
    if not options:
        low_bit_model(seed=1, **SAVED["llama"]).save_low_bit(folder)
    for error in forked(2).outcomes(load_differing, [saved["llama"], folder], [{}, options or {}]):
        assert isinstance(error, ValueError) and words in str(error)


def test_a_load_that_fails_on_one_rank_ends_the_others(forked, saved):
    options = [{}, {"hidden_size": 128}]
    first, second = forked(2).outcomes(load_differing, [saved["llama"]] * 2, options)
    assert isinstance(first, RankError) and "Rank 1 has failed" in str(first)
    assert isinstance(second, ValueError)


def refusals(rank, folder, destination):
    for options, words in [
        ({"tp_size": 3}, "tp_size is 3"),
        ({"optimize_model": False}, "needs optimize_model=True"),
        ({"device_map": "cuda:0"}, "CPUs only"),
        ({"device_map": {"": 0}}, "CPUs only"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(rank, folder, **options)
    with pytest.raises((ValueError, RankError), match="all fused|has failed"):
        split(rank, low_bit_model("llama", options={"modules_to_not_convert": ["q_proj"]}))
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config={"tp_size": 2})
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(ValueError, match="same inputs"):
        model.generate(IDS + rank, max_new_tokens=1)
    with pytest.raises(IndexError):
        model.generate(IDS + 1000, max_new_tokens=1)
    model.save_low_bit(destination)
    return all_logits(model)


@pytest.mark.filterwarnings("ignore:.*not fused")
def test_refusals_leave_the_ranks_in_step_and_only_rank_0_saves(forked, saved, tmp_path):
    for found in forked(2).results(refusals, saved["llama"], tmp_path):
        assert_same(found, all_logits(load(None, tmp_path)))


def test_without_torchrun_there_is_one_rank(saved, monkeypatch):
    model = load(0, saved["llama"])
    assert runtime_of(model).ranks is None and not torch.distributed.is_initialized()
    for options, words in [
        ({"tp_plan": {"lm_head": "colwise"}}, 'must be "auto"'),
        ({"tp_size": 2}, "torchrun"),
        ({"device_mesh": object()}, "device_mesh"),
        ({"distributed_config": {"fsdp_size": 2}}, "fsdp_size"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(None, saved["llama"], **options)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK must be from 0 to 1"):
        load(0, saved["llama"])


def test_a_rank_that_never_comes_is_an_error(saved, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"WORLD_SIZE": 2, "RANK": 0, "MASTER_PORT": port, "LOWBIT_RANK_TIMEOUT": 0.2}
    for name, value in (settings | {"MASTER_ADDR": ""}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(RankError, match="did not meet"):
        load(0, saved["llama"])


def hosts_in_use(rank, folder):
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    model = load(rank, folder)
    return model and {each.laddr.ip for each in psutil.Process().net_connections("tcp")}


def test_ranks_meet_on_loopback(forked, saved):
    for hosts in forked(2).results(hosts_in_use, saved["llama"]):
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def lose_rank_1(rank, folder, fate, over_sockets, leads=False):
    os.environ["LOCAL_WORLD_SIZE"] = "1" if over_sockets else os.environ["WORLD_SIZE"]
    model = load(rank, folder)
    # Only a hang may need the timeout.
    runtime_of(model).ranks.world.timeout = 0.3 if fate == signal.SIGSTOP else 1000
    if rank == 1:
        os.kill(os.getpid(), fate)
    if leads:
        with following.leading(model, (is_told := threading.Event()).set):
            is_told.wait()
    with pytest.raises(RankError) as first:
        model(IDS)
    with pytest.raises(RankError, match="must be restarted"):
        model(IDS)
    raise first.value


@pytest.mark.parametrize(
    "fate, over_sockets, leads, words",
    [
        (signal.SIGKILL, False, False, "Rank 1 has ended"),
        (signal.SIGSTOP, False, False, "Rank 1 has not answered"),
        (signal.SIGKILL, True, False, "Another rank has ended"),
        (signal.SIGSTOP, True, False, "has not answered"),
        (signal.SIGSTOP, False, True, "Rank 1 has not answered"),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_the_others(saved, fate, over_sockets, leads, words):
    with ForkedRanks(2) as ranks:
        ranks.start(lose_rank_1, saved["llama"], fate, over_sockets, leads)
        error = ranks.outcome(0)
    assert isinstance(error, RankError) and words in str(error)


def interrupted(rank, folder):
    model = load(rank, folder)
    transport = runtime_of(model).ranks.world._transport
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 1:
        while transport.arrivals[0] <= transport.arrivals[1]:
            time.sleep(0.01)
        transport._processes[0].send_signal(signal.SIGINT)
        while not transport._has_left[0]:
            time.sleep(0.01)
    model(IDS)


def test_ctrl_c_ends_a_wait_for_another_rank(forked, saved):
    first, second = forked(2).outcomes(interrupted, saved["llama"])
    assert isinstance(first, KeyboardInterrupt) and isinstance(second, RankError)


PROGRAM = """
import os, sys, torch, lowbit_llm
model = lowbit_llm.AutoModelForCausalLM.from_pretrained(sys.argv[1], tp_plan="auto")
torch.manual_seed(torch.distributed.get_rank())
ids = model.generate(torch.tensor([[1, 2, 3]]), do_sample=True, max_new_tokens=8)
os.write(1, f"{ids.tolist()}\\n".encode())
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow(40)
def test_under_torchrun(saved, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    command = [*torchrun, tmp_path / "program.py", saved["llama"]]
    printed = subprocess.check_output(command, text=True, timeout=300)
    model = load(None, saved["llama"])
    torch.manual_seed(0)
    ids = model.generate(torch.tensor([[1, 2, 3]]), do_sample=True, max_new_tokens=8)
    assert printed.splitlines() == [str(ids.tolist())] * 2


@pytest.mark.slow(40)
def test_the_server_starts_its_ranks_and_ends_when_one_is_lost(saved, tokenizer):
    folder = saved["qwen3_5_text"]
    models = f"split={folder}", f"whole={folder}"
    command = [sys.executable, "-m", "lowbit_llm", "serve", *models, "--ranks=2", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "Serving at" in line)
            url = line.split()[-1].rstrip("]")
            opener, texts = urllib.request.build_opener(urllib.request.ProxyHandler({})), set()
            for name in ("split", "whole", "split"):
                body = {"model": name, "prompt": "Hello", "max_tokens": 9, "temperature": 0}
                with opener.open(f"{url}/completions", json.dumps(body).encode(), 120) as response:
                    texts.add(json.load(response)["choices"][0]["text"])
            [follower] = psutil.Process(server.pid).children()
            follower.kill()
            assert server.wait(120) == 1 and "Rank 1 has ended" in server.stderr.read()
        finally:
            server.kill()
    [alone] = generate_many(load(None, folder), tokenizer, ["Hello"], max_new_tokens=9)
    assert texts == {alone.text}
