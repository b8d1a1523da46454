"""A reply is the same alone and among others, whatever is cached, drafted or preempted."""

import copy
import weakref

import pytest
import torch
from tiny import float_model, low_bit_model, random_ids
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm.batching.job import Job, Listener, plan_reply
from lowbit_llm.batching.scheduler import Scheduler
from lowbit_llm.generation.runner import ProgramRunner
from lowbit_llm.kernels.chunks import CHUNK_TOKENS
from lowbit_llm.ops.native import NativeProgram

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
SHARED = "A long preamble that several prompts have in common. " * 3
PROMPTS = [SHARED * (i % 3) + "abc " * i + str(i) for i in range(16)]


def alone(model, tokenizer, prompt, seed, **options):
    ids = torch.tensor([tokenizer.encode(prompt)])
    torch.manual_seed(seed)
    return model.generate(ids, lookahead=0, **options)[0, ids.shape[1] :].tolist()


def many(model, tokenizer, prompts=PROMPTS, **options):
    return lowbit_llm.generate_many(model, tokenizer, prompts, progress=False, **options)


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.fixture(autouse=True)
def shared_passes(monkeypatch):
    """The number of replies in each shared pass. The scheduler outlives one that fails."""
    sizes, failures = [], []

    def step(self, pieces, *others, real=ProgramRunner.step):
        try:
            logits = real(self, pieces, *others)
        except Exception as error:
            failures.append(error)
            raise
        sizes.extend([len(pieces)] if len(pieces) > 1 else [])
        return logits

    monkeypatch.setattr(ProgramRunner, "step", step)
    yield sizes
    assert all(isinstance(error, Planted) for error in failures), failures[0]


class Planted(MemoryError):
    pass


@pytest.mark.parametrize("family", KINDS)
def test_seeded_replies_equal_those_of_generate(family, tokenizer, shared_passes):
    model, options = low_bit_model(family), {"max_new_tokens": 20, **SAMPLING}
    results = many(model, tokenizer, seed=range(16), **options)
    for seed, (prompt, result) in enumerate(zip(PROMPTS, results, strict=True)):
        assert result.token_ids == alone(model, tokenizer, prompt, seed, **options)
    assert sum(result.cached_tokens >= len(SHARED) for result in results) >= 6
    assert max(shared_passes) > 8


@pytest.mark.slow(25)
def test_real_chats_equal_stream_chat(smol, smol_tokenizer):
    questions = ["你好", "Name three colours.", "Count to twenty.", "Count to twenty, please."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    options = {"max_new_tokens": 24, "stop_strings": ["7"], **SAMPLING}
    results = many(smol, smol_tokenizer, chats, seed=5, **options)
    for question, result in zip(questions, results, strict=True):
        torch.manual_seed(5)
        assert result.text == smol.chat(smol_tokenizer, question, **options)[0]


def test_drafts_in_a_batch(model, tokenizer, cheap_drafts):
    plain = many(model, tokenizer, PROMPTS[:6], max_new_tokens=70, lookahead=0)
    for assistant in (None, copy.deepcopy(model), low_bit_model(seed=4)):
        results = many(model, tokenizer, PROMPTS[:6], max_new_tokens=70, assistant_model=assistant)
        assert [r.token_ids for r in results] == [r.token_ids for r in plain]
        assert sum(result.speculation.drafted for result in results) > 0


@pytest.mark.parametrize("kind", ["unfused", "longrope", "recurrent"])
def test_models_that_cannot_share_a_pass(kind, tokenizer):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 30, **factors}
    if kind == "recurrent":
        model = float_model("lfm2", layer_types=["conv", "full_attention"], head_dim=...)
        model = lowbit_llm.optimize_model(model, tokenizer=tokenizer)
    elif kind == "longrope":
        model = low_bit_model(rope_parameters=rope)
    else:
        model = low_bit_model(options={"optimize_llm": False})
    questions = ["Hi", "x" * 50, "Why?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = [result.text for result in many(model, tokenizer, chats, max_new_tokens=30)]
    assert texts == [model.chat(tokenizer, each, max_new_tokens=30)[0] for each in questions]


def submit(scheduler, model, length, seed=0, **options):
    prompt = random_ids(length, seed=seed).tolist()
    options = {"max_new_tokens": 100, "eos_token_id": [], **options}
    decoding = plan_reply(model, prompt, options, [], scheduler.token_limit)
    scheduler.submit(job := Job(prompt, decoding, seed, Listener(), str))
    return job


def finish(scheduler):
    while scheduler.running or scheduler.waiting:
        scheduler.step()
        assert (
            scheduler.used_bytes
            <= scheduler.pool.budget + scheduler.pool.bytes_for(64) * scheduler.running
        )


def test_a_small_budget_preempts_and_changes_nothing(model):
    replies = []
    for budget in (None, 1024 * 512):
        scheduler = Scheduler(model, 8, budget, 48)
        jobs = [submit(scheduler, model, 20, i, max_new_tokens=250, **SAMPLING) for i in range(6)]
        finish(scheduler)
        replies.append([job.tokens for job in jobs])
    assert scheduler.preemptions > 0 and replies[0] == replies[1]
    assert scheduler.pool.idle_bytes <= scheduler.pool.budget and scheduler.token_limit == 512


def test_a_long_prompt_does_not_stall_a_running_reply(model):
    scheduler = Scheduler(model, 8, None, 48)
    first = submit(scheduler, model, 5)
    scheduler.step()
    second = submit(scheduler, model, 480, seed=1)
    for step in range(10):
        assert not second.completion.token_ids
        scheduler.step()
        assert len(first.completion.token_ids) == step + 2
    assert len(second.completion.token_ids) == 1


def test_a_short_prompt_passes_a_long_one_and_its_copies_which_is_read_once(model):
    scheduler = Scheduler(model, 4, None, 48)
    long, *copies = (submit(scheduler, model, 6 * CHUNK_TOKENS, max_new_tokens=1) for _ in range(5))
    scheduler.step()
    short = submit(scheduler, model, 5, seed=1, max_new_tokens=1)
    scheduler.step()
    assert short.has_ended and not long.has_ended
    finish(scheduler)
    assert all(job.completion.cached_tokens > 6 * CHUNK_TOKENS - 16 for job in copies)


@pytest.mark.parametrize("lacks", ["turns", "memory"])
def test_a_flow_of_short_prompts_does_not_starve_a_long_one(model, lacks):
    scheduler = Scheduler(model, 4, 1024 * 512 if lacks == "memory" else None, 48)
    submit(scheduler, model, 5, max_new_tokens=8)
    scheduler.step()
    long, shorts = submit(scheduler, model, 450, seed=1, max_new_tokens=1), []
    while not long.has_ended:
        assert len(shorts) < 40
        shorts.append(submit(scheduler, model, 48, seed=2 + len(shorts), max_new_tokens=3))
        scheduler.step()
    assert shorts[0].has_ended


@pytest.mark.parametrize("lookahead", [0, 8])
def test_a_reply_goes_in_and_out_of_company(model, lookahead, cheap_drafts):
    """The company stays both for less and for more than one set of rotary tables lasts."""
    scheduler, options = Scheduler(model, 8, None, 48), {"max_new_tokens": 900, **SAMPLING}
    expected = submit(scheduler, model, 5, lookahead=0, **options)
    finish(scheduler)
    job = submit(scheduler, model, 5, lookahead=lookahead, **options)
    for stay in (1, 3, 150, 2):
        for _ in range(4):
            scheduler.step()
        visitor = submit(scheduler, model, 9, stay, max_new_tokens=stay, lookahead=0)
        while not visitor.has_ended:
            scheduler.step()
    assert not job.has_ended
    finish(scheduler)
    assert job.tokens == expected.tokens


def test_cancelling_frees_the_place_in_one_step(model):
    scheduler = Scheduler(model, 1, None, 48)
    running, waiting, last = (submit(scheduler, model, 5, seed) for seed in range(3))
    scheduler.step()
    running.is_cancelled = waiting.is_cancelled = True
    scheduler.step()
    assert running.completion.finish_reason == waiting.completion.finish_reason == "cancelled"
    assert len(last.completion.token_ids) == 1


@pytest.mark.parametrize("where", ["sampling", "layers"])
def test_a_failing_reply_harms_no_other(model, monkeypatch, caplog, where):
    def fail(*_, **__):
        raise Planted

    def picky(program, spans, *others, real=NativeProgram.run, **options):
        run = fail if any(span.end == 7 for span in spans) else real
        return run(program, spans, *others, **options)

    scheduler = Scheduler(model, 8, None, 48)
    expected = submit(scheduler, model, 5)
    finish(scheduler)
    if where == "layers":
        monkeypatch.setattr(NativeProgram, "run", picky)
    good = submit(scheduler, model, 5, lookahead=0)
    bad = submit(scheduler, model, 7, 1, logits_processor=[fail] * (where == "sampling"))
    finish(scheduler)
    assert isinstance(bad.error, MemoryError) and good.tokens == expected.tokens
    logged = [record for record in caplog.records if record.name == "lowbit_llm.batching"]
    assert scheduler.shared_pass_failures == len(logged) == (where == "layers")


def test_nan_logits_fail_only_their_own_prompt(model, tokenizer):
    def overflow(ids, scores):
        if ids[0, 0] == tokenizer.encode("b")[0]:
            raise FloatingPointError("The logits are NaN.")
        return scores

    options = {"max_new_tokens": 3, "logits_processor": [overflow]}
    with pytest.warns(RuntimeWarning, match="1 of 3 replies .* Prompt 1: .*NaN"):
        first, failed, last = many(model, tokenizer, ["a", "b", "c"], **options)
    assert [first, last] == many(model, tokenizer, ["a", "c"], **options)
    assert (failed.finish_reason, failed.text) == ("error", "") and "NaN" in failed.error
    with pytest.raises(FloatingPointError, match="Prompt 0: .*NaN"):
        many(model, tokenizer, ["b"], **options)


def test_only_the_jobs_at_work_exist(model, tokenizer, monkeypatch):
    jobs, counts = weakref.WeakSet(), []

    def init(job, *arguments, real=Job.__init__):
        real(job, *arguments)
        jobs.add(job)
        counts.append(len(jobs))

    monkeypatch.setattr(Job, "__init__", init)
    many(model, tokenizer, map(str, range(30)), max_new_tokens=1, max_streams=2)
    assert len(counts) == 30 and max(counts) <= 5


def test_a_checkpoint_saved_without_use_cache(model, tokenizer, shared_passes):
    trained = low_bit_model(use_cache=False)
    assert trained.generation_config.use_cache is False
    results = many(trained, tokenizer, ["a", "b"], max_new_tokens=3, lookahead=0)
    assert shared_passes == [2] * 3
    assert results == many(model, tokenizer, ["a", "b"], max_new_tokens=3, lookahead=0)


def test_results_arrive_as_they_end_and_bad_input_is_named(model, tokenizer):
    seen = {}
    results = many(model, tokenizer, PROMPTS[:3], max_new_tokens=2, on_result=seen.__setitem__)
    assert [seen[i] for i in range(3)] == results and results[0].finish_reason == "length"
    assert many(model, tokenizer, []) == []
    for prompts, options, message in [
        (["a", ""], {}, "Prompt 1: The prompt is empty"),
        (["a", 5], {}, "Prompt 1"),
        (["a" * 20000], {}, "Prompt 0: The prompt is too long: 20000 tokens"),
        ("a", {}, "must be a list"),
        (["a"], {"seed": [1, 2]}, "2 seeds"),
        (["a"], {"num_beams": 2}, "need model.generate"),
        (["a"], {"use_cache": False}, "need model.generate"),
        (["a", "b" * 9], {"max_length": 5}, "Prompt 1: The prompt is too long: 9 tokens"),
        (["a"], {"max_tokens": 2}, "not a generation option"),
        (["a"], {"cache_budget": 10}, "too small"),
        (["a"], {"max_streams": 0}, "max_streams"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            many(model, tokenizer, prompts, **options)
