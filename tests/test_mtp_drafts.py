"""An MTP layer guesses the same however a text reached it, and for many texts in one pass."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from mtp_checkpoints import KINDS, save_checkpoint
from safetensors.torch import load_file, save_file
from tiny import random_ids, relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.batching.job import Job, Listener, plan_reply
from lowbit_llm.batching.scheduler import Scheduler
from lowbit_llm.generation import draft_head
from lowbit_llm.generation.draft_length import Acceptance, DraftPrice
from lowbit_llm.generation.drafters import PromptLookup
from lowbit_llm.generation.mtp import mtp_layer_of
from lowbit_llm.generation.mtp_cache import mtp_cache_of
from lowbit_llm.generation.mtp_drafter import MtpDrafter, MtpRunner
from lowbit_llm.models import family_names

OPTIONS = {"max_new_tokens": 12, "eos_token_id": [], "use_mtp": True, "lookahead": 3}
PLAIN = OPTIONS | {"use_mtp": None, "lookahead": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    save_checkpoint("qwen3_5_text", folder)
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8")


@pytest.fixture
def guesses(monkeypatch, cheap_drafts):
    """Every draft is as long as allowed. By text and draft so far, the layer's hidden state."""
    found, texts = {}, {}

    def together(self, requests, real=MtpDrafter.draft_together):
        texts.update({request.drafter.cache: tuple(request.tokens) for request in requests})
        return real(self, requests)

    def step(self, tokens, hidden, predicts=True, real=MtpRunner.step):
        hidden = real(self, tokens, hidden, predicts)
        for cache, row in zip(tokens, hidden, strict=True) if predicts else ():
            found[texts[cache], cache.end - len(texts[cache])] = row.clone()
        return hidden

    monkeypatch.setattr(MtpDrafter, "draft_together", together)
    monkeypatch.setattr(MtpRunner, "step", step)
    monkeypatch.setattr(Acceptance, "best_length", lambda self, evidence, price, most: most)
    return found


def submit(scheduler, model, prompt, **options):
    decoding = plan_reply(model, prompt, OPTIONS | options, [], scheduler.token_limit)
    scheduler.submit(job := Job(prompt, decoding, 0, Listener(), str))
    return job


def finish(scheduler):
    while scheduler.running or scheduler.waiting:
        scheduler.step()


def assert_guessed_as_from_scratch(model, guesses):
    """Each text is given to a new reply, without its last token. That is chosen again."""
    before = dict(guesses)
    texts = sorted({text for text, _ in before}, key=len)
    for text in texts[:: len(texts) // 3]:
        guesses.clear()
        model.generate(torch.tensor([text[:-1]]), **OPTIONS | {"max_new_tokens": 5})
        for depth in range(3):
            key = text, depth
            assert key not in before or torch.equal(guesses[key], before[key])


def plain_join(config, joint, embedded, hidden):
    *norms, projection = joint
    size = config.hidden_size
    epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    streams = F.rms_norm(hidden.unflatten(1, (-1, size)), [size], eps=epsilon)
    streams = streams * norms[1].view(-1, size)
    embedded = F.rms_norm(embedded, [size], norms[0], epsilon)[:, None].expand_as(streams)
    return (torch.cat((embedded, streams), -1) @ projection.T).flatten(1)


def stock_guess(model, block, joint, text, depth):
    """From the whole text at once, by the stock decoder and plain arithmetic."""
    size, mixer = block.config.hidden_size, getattr(block, "hyper_connection_mixer", None)

    def run(decoder, rows=None, **inputs):
        """Hooks put all residual streams in, and take them out."""
        outputs, first, last = [], decoder.layers[0], decoder.layers[-1]
        hooks = [last.register_forward_hook(lambda *call: outputs.append(call[2]))]
        if rows is not None:
            hooks.append(first.register_forward_pre_hook(lambda _, args: (rows[None], *args[1:])))
            inputs["inputs_embeds"] = rows[None, :, :size]
        final = decoder(**inputs, use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return (final if mixer is None else outputs[0])[0]

    tokens, hidden = list(text[1:]), run(model.model, input_ids=torch.tensor([text[:-1]]))
    for _ in range(depth + 1):
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        output = run(block, plain_join(block.config, joint, embedded, hidden))[-1:]
        hidden = torch.cat((hidden, output))
        tokens.append(int(model.lm_head(output if mixer is None else mixer(output)).argmax()))
    return output[0]


@pytest.mark.parametrize("family", sorted(KINDS.keys() & {*family_names()}))
@torch.no_grad()
def test_each_kind_of_layer_is_fused_right_and_saved(family, tmp_path, guesses):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    block, joint = save_checkpoint(family, tmp_path / "float", loudness=30)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", load_in_low_bit="sym_int8")
    converted = mtp_layer_of(model).block
    assert converted.fusion_plan().program is not None
    weights = lowbit_llm.dequantize(converted).state_dict()
    for name, weight in block.state_dict().items():
        if "embed" not in name:
            assert (weights[name] - weight).norm() <= 0.11 * weight.norm(), name
            weight.copy_(weights[name])
    # In a text, the residual streams are too much alike to show a mix-up.
    inputs = torch.randn(5, len(joint[0])), torch.randn(5, len(joint[1]))
    joined = mtp_layer_of(model).join(*inputs)
    assert relative_error(joined, plain_join(block.config, joint, *inputs)) < 0.03

    model.save_low_bit(tmp_path / "saved")
    loaded, ids = AutoModelForCausalLM.load_low_bit(tmp_path / "saved"), random_ids(1, 30)
    drafted = loaded.generate(ids, **OPTIONS)
    assert torch.equal(drafted, model.generate(ids, **PLAIN))
    texts = [text for text, depth in guesses if depth == 1][:3]
    for depth in (0, 1):
        pairs = ((guesses[t, depth], stock_guess(model, block, joint, t, depth)) for t in texts)
        # Not all, since rounding can tip the choice of an expert, a key or a token.
        assert any(relative_error(*pair) < 0.03 for pair in pairs)
    if family in ("qwen4_moe_text", "glm_moe_dsa"):  # those with more state than keys and values
        assert_guessed_as_from_scratch(model, guesses)


def test_replies_share_the_layers_passes(model, guesses, monkeypatch):
    sizes = []

    def run_ops(self, caches, *others, real=MtpRunner._run_ops, **options):
        sizes.append(len(caches))
        return real(self, caches, *others, **options)

    monkeypatch.setattr(MtpRunner, "_run_ops", run_ops)
    scheduler = Scheduler(model, 8, None, 48)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 7, 30, 150)]
    jobs = [submit(scheduler, model, prompt, lookahead=1 + i) for i, prompt in enumerate(prompts)]
    scheduler.step()
    sizes.clear()
    scheduler.step()
    assert sizes == [4, 3, 2, 1]
    finish(scheduler)
    assert scheduler.shared_pass_failures == 0
    for job, prompt in zip(jobs, prompts, strict=True):
        assert job.tokens == model.generate(torch.tensor([prompt]), **PLAIN)[0].tolist()
    assert sum(job.completion.speculation.accepted for job in jobs) > 15
    assert_guessed_as_from_scratch(model, guesses)


def test_a_reused_prefix_brings_the_layers_cache(model, tokenizer, guesses, tmp_path):
    chat = lowbit_llm.Chat(model, tokenizer, **OPTIONS)
    chat.send("A first question, which is long enough to fill more than one page of the cache.")
    guesses.clear()
    chat.send("And a second.")
    chat.save(tmp_path / "chat")
    (restored := lowbit_llm.Chat.load(tmp_path / "chat", model, tokenizer)).send("A third.")
    assert restored.stats[-1].reused_tokens > chat.stats[1].reused_tokens > 64
    assert_guessed_as_from_scratch(model, guesses)

    scheduler, shared = Scheduler(model, 8, 2**30, 48), random_ids(100).tolist()
    submit(scheduler, model, shared)
    finish(scheduler)
    guesses.clear()
    jobs = [submit(scheduler, model, shared[:95] + [token] * 5) for token in (1, 2)]
    finish(scheduler)
    assert all(job.completion.cached_tokens > 64 for job in jobs)
    assert_guessed_as_from_scratch(model, guesses)


def test_drafts_go_on_where_the_models_hidden_states_are_missing(tmp_path, guesses):
    save_checkpoint("glm4_moe", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8")
    for first_options, first_read in ((OPTIONS, 1), (PLAIN, 21)):
        scheduler, prompt = Scheduler(model, 8, None, 48), random_ids(30).tolist()
        submit(scheduler, model, prompt, **first_options)
        finish(scheduler)
        job = submit(scheduler, model, prompt := prompt[:20] + [1, 2, 3])
        scheduler.step()
        [stream] = scheduler._running
        finish(scheduler)
        assert (job.completion.cached_tokens, mtp_cache_of(stream.cache).first) == (20, first_read)
        assert job.tokens == model.generate(torch.tensor([prompt]), **PLAIN)[0].tolist()
        assert job.completion.speculation.accepted > 4


def test_an_indexer_with_a_running_state_keeps_its_prefix_too(tmp_path, tokenizer, guesses):
    if "qwen4_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    save_checkpoint("qwen4_text", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8")
    chat = lowbit_llm.Chat(model, tokenizer, system="A system prompt. " * 3, **OPTIONS)
    chat.send("One"), chat.undo()
    reply = chat.send("Two")
    assert chat.stats[-1].reused_tokens > 40 and mtp_cache_of(chat._cache).first == 1
    assert chat.stats[-1].speculation.accepted > 4
    chat.undo()
    assert chat.send("Two", use_mtp=False, lookahead=0) == reply


def test_unfused_layers_draft_too(tmp_path, cheap_drafts):
    """No kernel takes heads of this size."""
    save_checkpoint("glm4_moe", tmp_path, head_dim=24)
    with pytest.warns(UserWarning, match="not fused"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8")
    drafted = model.generate(random_ids(1, 70), return_dict_in_generate=True, **OPTIONS)
    assert torch.equal(drafted.sequences, model.generate(random_ids(1, 70), **PLAIN))
    assert drafted.speculation.accepted > 4


def test_the_budget_counts_the_layers_cache_and_a_lone_reply_outlives_it(model, cheap_drafts):
    prompt, used = random_ids(100).tolist(), []
    for options in (PLAIN, OPTIONS):
        scheduler = Scheduler(model, 8, None, 48)
        submit(scheduler, model, prompt, **options)
        scheduler.step(), scheduler.step()
        running = scheduler.used_bytes
        finish(scheduler)
        used.append((running, scheduler.pool.idle_bytes))
    keys_and_values = 128 * 2 * 2 * 64 * 2  # two pages, two heads, in float16
    for without, with_mtp in zip(*used, strict=True):
        assert keys_and_values <= with_mtp - without < 1.1 * keys_and_values

    expected = model.generate(torch.tensor([prompt]), **PLAIN)[0].tolist()
    scheduler = Scheduler(model, 8, scheduler.pool.bytes_for(128), 48)
    jobs = [submit(scheduler, model, prompt) for _ in range(2)]
    for _ in range(30):
        scheduler.step()
        assert scheduler.running <= 1
    assert [job.tokens for job in jobs] == [expected] * 2


def test_a_failed_shared_draft_is_tried_again_one_by_one(model, guesses, monkeypatch):
    def picky(self, hidden, real=MtpRunner.guess):
        if len(hidden) > 1:
            raise MemoryError
        return real(self, hidden)

    monkeypatch.setattr(MtpRunner, "guess", picky)
    scheduler = Scheduler(model, 8, None, 48)
    jobs = [submit(scheduler, model, random_ids(9, seed=seed).tolist()) for seed in range(2)]
    finish(scheduler)
    assert scheduler.shared_pass_failures and all(job.error is None for job in jobs)
    assert_guessed_as_from_scratch(model, guesses)


def test_a_full_batch_tries_a_draft_before_its_price_is_known():
    price = DraftPrice()
    price.record(16, 0, 1.0)
    assert Acceptance().best_length(16, price.of(16), 11) == 1


def test_the_layer_and_lookup_share_the_drafts_by_default(model, cheap_drafts, monkeypatch):
    used = []
    for kind in (MtpDrafter, PromptLookup):

        def together(self, requests, real=kind.draft_together):
            used.append(type(self))
            return real(self, requests)

        monkeypatch.setattr(kind, "draft_together", together)

    def drafters(ids, **options):
        used.clear()
        output = model.generate(ids, max_new_tokens=12, eos_token_id=[], **options)
        assert torch.equal(output, model.generate(ids, **PLAIN))
        return set(used)

    # The prompt ends as it began, and between them stands what the model makes of that.
    start = random_ids(1, 20)
    quoting = torch.cat((model.generate(start, **PLAIN | {"max_new_tokens": 40}), start), 1)
    assert MtpDrafter in drafters(start)
    assert PromptLookup in drafters(quoting)
    assert drafters(quoting, use_mtp=True) == {MtpDrafter}
    assert drafters(quoting, use_mtp=False) == {PromptLookup}
    assert drafters(quoting, prompt_lookup_num_tokens=3) == {PromptLookup}
    assert drafters(quoting, lookahead=0) == set()


def test_a_damaged_layer_that_nobody_asked_for_costs_one_warning(tmp_path):
    save_checkpoint("glm4_moe", tmp_path)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors = {name: t[:5] if "eh_proj" in name else t for name, t in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8")
    ids = random_ids(1, 9)
    with pytest.warns(UserWarning, match="prompt lookup alone.*damaged") as caught:
        for _ in range(2):
            output = model.generate(ids, max_new_tokens=12, eos_token_id=[])
    assert len(caught) == 1 and torch.equal(output, model.generate(ids, **PLAIN))


def test_the_small_head_guesses_as_the_full_one_among_the_tokens_in_use(model, monkeypatch):
    monkeypatch.setattr(draft_head, "KEPT_PANELS", 3)
    full = model.lm_head.parsed()
    head, rows = draft_head.DraftHead(full), model.lm_head.weight.materialize()
    last = full.rows - 1  # in a panel that is not whole
    assert head.guess(rows[:48]) == list(range(48))
    assert max(head.guess(rows[[100, last]])) < 48
    head.take_in([20, 100, last])
    assert head.guess(rows[[20, 100, last]]) == [20, 100, last]
    assert head.guess(rows[[0]]) != [0]


def test_replies_draft_with_the_small_head(tmp_path, cheap_drafts, monkeypatch):
    monkeypatch.setattr(draft_head, "KEPT_PANELS", 8)
    save_checkpoint("glm4_moe", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8")
    ids, options = random_ids(1, 9), OPTIONS | {"max_new_tokens": 40}
    drafted = model.generate(ids, return_dict_in_generate=True, **options)
    assert draft_head.DraftHead in model.lm_head.parsed().derived
    assert torch.equal(drafted.sequences, model.generate(ids, **PLAIN | {"max_new_tokens": 40}))
    assert drafted.speculation.accepted > 4
