"""Programs written for BigDL-LLM, with the package's name replaced."""

from pathlib import Path

import pytest
import torch
import transformers
from lowbit_llm.optimize import load_low_bit, low_memory_init
from lowbit_llm.transformers import AutoModelForCausalLM, qlora
from lowbit_llm.utils import BenchmarkWrapper
from tiny import SMOL, byte_tokenizer, float_model, random_ids
from torch import nn

import lowbit_llm
from lowbit_llm.compat.arguments import NEAREST_FORMATS

IDS = random_ids(1, 12)
FIXTURE = Path(__file__).parent / "fixtures/module-v1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    float_model().save_pretrained(folder), byte_tokenizer().save_pretrained(folder)
    return folder


def format_of(model):
    return model.model.layers[0].mlp.up_proj.parsed().format.name


@pytest.mark.parametrize("name", NEAREST_FORMATS)
def test_formats_are_mapped_with_a_notice(folder, name):
    with pytest.warns(UserWarning, match=f"{name} becomes"):
        model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=name)
    assert format_of(model) == NEAREST_FORMATS[name]


@pytest.mark.filterwarnings("error")
def test_what_is_honoured_is_quiet(folder):
    defaults = {"cpu_embedding": False, "model_hub": "huggingface", "torch_dtype": "auto"}
    load = AutoModelForCausalLM.from_pretrained
    assert format_of(load(folder, load_in_low_bit="woq_int4", **defaults)) == "sym_int4"
    assert format_of(load(folder, load_in_4bit=True, use_cache=True)) == "int4"
    assert load(folder, load_in_low_bit="bf16", optimize_model=True).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["mixed_precision", "cpu_embedding", "disk_embedding", "imatrix"])
def test_needless_arguments_get_a_notice(folder, name):
    with pytest.warns(UserWarning, match=f"{name} is not needed"):
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **{name: True})
    with pytest.warns(UserWarning, match=f"{name} is not needed"):
        lowbit_llm.optimize_model(float_model(), low_bit="sym_int4", **{name: True})


def test_arguments_that_lose_to_others_get_a_notice(folder):
    load = AutoModelForCausalLM.from_pretrained
    with pytest.warns(UserWarning, match="torch_dtype=torch.float16 is ignored"):
        model = load(folder, load_in_low_bit="bf16", torch_dtype=torch.float16)
    with pytest.warns(UserWarning, match="max_step_draft is ignored"):
        model.generate(IDS, max_new_tokens=1, lookahead=0, max_step_draft=4)
    with pytest.raises(ValueError, match="not low-bit"):
        load(folder, load_in_low_bit="bf16", optimize_model="require")
    with low_memory_init():
        empty = transformers.LlamaForSequenceClassification.from_pretrained(folder, num_labels=5)
    assert empty.score.out_features == 5


def test_langchain_options_reach_the_tokenizer_and_the_reply(folder):
    from lowbit_llm.langchain.llms import TransformersLLM

    llm = TransformersLLM.from_model_id(str(folder.parent), {"subfolder": folder.name})
    options = {"max_new_tokens": 12, "temperature": 0}
    whole = llm.invoke("Hello", **options)
    assert whole and "".join(llm.stream("Hello", **options)) == whole
    start = whole[: whole.index(whole[-2:])]
    options["stop"] = [whole[-2:]]
    assert llm.invoke("Hello", **options) == "".join(llm.stream("Hello", **options)) == start


def test_the_embeddings_format(folder):
    with pytest.warns(UserWarning, match="q2_k becomes int3"):
        model = AutoModelForCausalLM.from_pretrained(
            folder, load_in_4bit=True, embedding_qtype="q2_k"
        )
    assert model.model.embed_tokens.parsed().format.name == "int3"


def test_refusals_give_the_remedy(folder):
    for options, remedy in [
        ({"model_hub": "modelscope"}, "snapshot_download"),
        ({"pipeline_parallel_stages": 2}, "device_map"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **options)
    with pytest.raises(NotImplementedError, match="lowbit-llm convert"):
        lowbit_llm.llm_convert(folder, "out", "llama")
    with pytest.raises(ValueError, match="merge_adapter"):
        qlora.LoraConfig(training_mode="qalora")


def test_speculative_loads_a_draft(folder, cheap_drafts):
    model = AutoModelForCausalLM.from_pretrained(folder, speculative=True)
    options = {"max_new_tokens": 20, "return_dict_in_generate": True}
    with pytest.warns(UserWarning, match="th_stop_draft"):
        output = model.generate(IDS, max_step_draft=4, th_stop_draft=0.6, **options)
    assert format_of(model.draft_model) == "int4" and output.speculation.accepted
    assert torch.equal(output.sequences, float_model().generate(IDS, **options).sequences)


def test_low_memory_init_and_load_low_bit(smol_folder, smol):
    with low_memory_init():
        empty = transformers.AutoModelForCausalLM.from_pretrained(SMOL, torch_dtype="auto")
    assert empty.lm_head.weight.is_meta
    assert load_low_bit(empty, smol_folder) is empty
    assert torch.equal(empty(IDS).logits, smol(IDS).logits)


def plain_module(width=70):
    layers = nn.Embedding(30, width), nn.LayerNorm(width), nn.Linear(width, 30, bias=False)
    layers[2].weight = layers[0].weight
    return nn.Sequential(*layers)


def test_any_module_saves_and_reloads(tmp_path):
    module = lowbit_llm.optimize_model(plain_module(), "sym_int4")
    module.save_low_bit(tmp_path)
    with low_memory_init():
        empty, narrow = plain_module(), plain_module(64)
    assert torch.equal(load_low_bit(empty, tmp_path)(IDS % 30), module(IDS % 30))
    assert empty[0].weight is empty[2].weight
    with pytest.raises(ValueError, match="does not fit"):
        load_low_bit(narrow, tmp_path)


def test_a_module_of_format_version_1_opens():
    output = load_low_bit(plain_module(), FIXTURE)(torch.tensor([7]))
    assert output[0, :2].tolist() == pytest.approx([-6.68446, -4.89271], rel=1e-5)


def test_benchmark_wrapper(smol, capsys):
    wrapper = BenchmarkWrapper(smol, do_print=True, verbose=True)
    assert wrapper.generate(IDS, max_new_tokens=5).equal(smol.generate(IDS, max_new_tokens=5))
    assert min(wrapper.first_cost, wrapper.rest_cost_mean, wrapper.peak_memory) > 0
    assert wrapper.config is smol.config and "First token" in capsys.readouterr().out


def test_qlora_entry_points(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="nf4")
    config = qlora.LoraConfig(r=4, target_modules=["q_proj"], training_mode="qlora")
    model = qlora.get_peft_model(qlora.prepare_model_for_kbit_training(model), config).train()
    model(IDS, labels=IDS).loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if "lora_B" in name]
    assert model.is_gradient_checkpointing and all(each.any() for each in gradients)


def test_llm_patch(folder):
    stock = transformers.AutoModelForCausalLM
    lowbit_llm.llm_patch(train=True)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    finally:
        lowbit_llm.llm_unpatch()
    assert format_of(model) == "int4" and transformers.AutoModelForCausalLM is stock


@pytest.mark.slow(30)
def test_langchain_and_llamaindex_classes(smol_folder):
    from lowbit_llm.langchain.embeddings import TransformersBgeEmbeddings, TransformersEmbeddings
    from lowbit_llm.langchain.llms import TransformersLLM, TransformersPipelineLLM
    from lowbit_llm.llamaindex.llms import IpexLLM

    saved, prompt = str(smol_folder), "1, 2, 3,"
    llm = TransformersLLM.from_model_id_low_bit(saved, {"temperature": 0})
    assert llm.invoke(prompt, max_new_tokens=3) == " 4,"
    options = {"task": "text-generation", "model_kwargs": {"temperature": 0, "max_new_tokens": 3}}
    assert TransformersPipelineLLM.from_model_id(saved, **options).invoke(prompt) == " 4,"
    llm = IpexLLM.from_model_id_low_bit(saved, max_new_tokens=3)
    assert llm.complete(prompt).text == " 4,"
    for kind in (TransformersEmbeddings, TransformersBgeEmbeddings):
        encoder = kind.from_model_id("sentence-transformers/all-MiniLM-L6-v2")
        cat, kitten, tax = torch.tensor(encoder.embed_documents(["a cat", "a kitten", "tax law"]))
        assert torch.cosine_similarity(cat, kitten, 0) > torch.cosine_similarity(cat, tax, 0)
