"""The lean decoding loop against transformers' own, on the same fused model."""

import multiprocessing
import os
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny import low_bit_model, random_ids

import lowbit_llm
from lowbit_llm.generation import generate, sampling

IDS = random_ids(3, 30)
MASK = (torch.arange(30) >= torch.tensor([[0], [7], [29]])).long()


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


class StopOnEven(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **kwargs):
        return (ids[:, -1] % 2 == 0) & (len(scores) > 4)


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def model(request):
    return low_bit_model(request.param)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {
            "do_sample": True,
            "top_p": 0.8,
            "temperature": 0.8,
            "top_k": 20,
            "num_return_sequences": 2,
        },
        {"do_sample": True, "top_p": 0.5, "top_k": 0, "min_p": 0.01},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"eos_token_id": list(range(0, 256, 9)), "min_new_tokens": 3},
        {"stopping_criteria": [StopOnEven()]},
        {"logits_processor": [lambda ids, scores: scores + ids[:, -1:] % 7 * scores.roll(1, -1)]},
    ],
    ids=lambda options: ",".join(options),
)
def test_results_equal_those_of_the_stock_loop(model, monkeypatch, options):
    def run():
        torch.manual_seed(1)
        streamer = Recorder()
        output = model.generate(
            IDS,
            attention_mask=MASK,
            max_new_tokens=70,
            streamer=streamer,
            return_dict_in_generate=True,
            output_scores=True,
            output_logits=True,
            **options,
        )
        ends = streamer.seen, output.past_key_values.get_seq_length(), torch.rand(1).item()
        return output.sequences, torch.stack(output.scores), torch.stack(output.logits), ends

    with monkeypatch.context() as patch:
        patch.setattr(transformers.GenerationMixin, "_sample", None)
        *lean, lean_ends = run()
    monkeypatch.setattr(generate, "_lean_loop", lambda *_: None)
    *stock, stock_ends = run()
    assert all(map(torch.equal, lean, stock)) and lean_ends == stock_ends


@torch.no_grad()
def test_positions_that_do_not_count_the_tokens_are_followed(model):
    positions = 3 * torch.arange(30).expand(3, 30)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    [logits] = model.generate(IDS, position_ids=positions, **options).logits
    assert torch.equal(logits, model(IDS, position_ids=positions).logits[:, -1])
    assert not torch.equal(logits, model(IDS).logits[:, -1])


def test_a_renamed_sampling_loop_costs_a_warning_and_not_the_import(monkeypatch):
    model, stock = low_bit_model(), transformers.GenerationMixin
    expected = model.generate(IDS[:1], max_new_tokens=5)
    monkeypatch.setattr(stock, "_renamed", stock._sample, raising=False)
    monkeypatch.delattr(stock, "_sample")
    loops = transformers.generation.utils.GENERATION_MODES_MAPPING
    monkeypatch.setitem(loops, transformers.generation.GenerationMode.GREEDY_SEARCH, "_renamed")
    runpy.run_path(generate.__file__, run_name="lowbit_llm.generation.imported_again")
    with pytest.warns(UserWarning, match="no GenerationMixin._sample, so generate runs"):
        lowbit_llm.optimize_model(model, None)
    assert torch.equal(model.generate(IDS[:1], max_new_tokens=5), expected)


def test_cache_on_off_passed_and_speculative_agree(model):
    ids, options = random_ids(1, 100).repeat(1, 3), {"max_new_tokens": 12, "eos_token_id": None}
    expected = model.generate(ids, **options)
    assert torch.equal(model.generate(ids, **options, use_cache=False), expected)
    assert torch.equal(model.generate(ids, **options, prompt_lookup_num_tokens=4), expected)
    assert torch.equal(
        model.generate(ids, **options, assistant_model=low_bit_model(seed=1)), expected
    )
    cache = model(ids[:, :43]).past_key_values
    assert torch.equal(model.generate(ids, **options, past_key_values=cache), expected)
    cache, mask = model(ids[:, :43]).past_key_values, torch.ones_like(ids)
    rest = model.generate(ids[:, 43:], **options, past_key_values=cache, attention_mask=mask)
    assert torch.equal(rest, expected[:, 43:])


def test_use_cache_false_of_a_checkpoint_does_not_stop_caching(tokenizer):
    model = low_bit_model(use_cache=False)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    assert model.generate(IDS, **options).past_key_values.get_seq_length() == IDS.shape[1] + 1
    assert model.generate(IDS, **options, use_cache=False).past_key_values is None
    chat = lowbit_llm.Chat(model, tokenizer, max_new_tokens=2)
    chat.send("one"), chat.send("two"), chat.send("three", use_cache=False)
    assert [stats.reused_tokens > 0 for stats in chat.stats] == [False, True, False]
    assert lowbit_llm.generate_many(model, tokenizer, ["a"], max_new_tokens=1)[0].token_ids


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.8, 0.999])
@pytest.mark.parametrize("ties", [False, True])
def test_top_p_after_top_k_equals_the_stock_warper(top_p, ties):
    scores = torch.randn(64, 3000) * 3
    scores = (scores * 2).round() / 2 if ties else scores
    processors = transformers.LogitsProcessorList(
        [transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(top_p)]
    )
    assert torch.equal(sampling.process(processors, None, scores), processors(None, scores))


def test_two_threads_each_get_their_solo_result(smol):
    def run(seed):
        return smol.generate(random_ids(1, 40 + seed, seed=seed), max_new_tokens=24).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(4))) == [run(seed) for seed in range(4)]


def test_more_threads_than_cpus(model):
    expected = model.generate(IDS, max_new_tokens=10)
    torch.set_num_threads(min(8 * os.cpu_count(), 64))
    assert torch.equal(model.generate(IDS, max_new_tokens=10), expected)


def test_a_fork_after_use_can_generate(model):
    expected = model.generate(IDS, max_new_tokens=10)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(
            int(not torch.equal(model.generate(IDS, max_new_tokens=10), expected))
        ),
        daemon=True,
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert torch.equal(model.generate(IDS, max_new_tokens=10), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimize", [False, True])
def test_past_key_values_works_without_warnings(optimize, caplog):
    model = low_bit_model(options={"optimize_llm": optimize})
    cache = model(IDS[:, :5]).past_key_values
    model(IDS[:, 5:7], past_key_values=cache)
    output = model.generate(
        IDS, past_key_values=cache, max_new_tokens=2, return_dict_in_generate=True
    )
    assert output.past_key_values is cache and cache.get_seq_length() == IDS.shape[1] + 1
    assert "deprecated" not in caplog.text
