"""Real checkpoints give sensible output in int4, and survive a save."""

import inspect
import shutil
import subprocess
import textwrap

import pytest
import torch
import transformers
from tiny import SMOL, mean_kl

import lowbit_llm


def convert_and_reload(auto_class, name, folder):
    model = auto_class.from_pretrained(name, load_in_4bit=True)
    model.save_low_bit(folder)
    return model, auto_class.load_low_bit(folder)


@pytest.fixture(scope="module")
def unseen_ids(smol_tokenizer):
    return smol_tokenizer(inspect.getsource(textwrap), return_tensors="pt").input_ids[:, :512]


def test_smollm_answers(smol, smol_tokenizer):
    response, _ = smol.chat(smol_tokenizer, "What is the capital of France?", max_new_tokens=12)
    assert "Paris" in response


@torch.no_grad()
def test_smollm_stays_close_to_float_with_fusion_and_without(smol, smol_folder, unseen_ids):
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    unfused = lowbit_llm.AutoModelForCausalLM.load_low_bit(smol_folder, optimize_model=False)
    logits = smol(unseen_ids).logits
    assert mean_kl(original(unseen_ids).logits, logits) < 0.09
    assert mean_kl(unfused(unseen_ids).logits, logits) < 0.002


@pytest.mark.slow(20)
def test_gpt2(tmp_path):
    models = convert_and_reload(lowbit_llm.AutoModelForCausalLM, "openai-community/gpt2", tmp_path)
    tokenizer = lowbit_llm.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    assert (
        tokenizer.decode(models[1].generate(**inputs, max_new_tokens=3)[0, -3:])
        == " Friday, Saturday"
    )
    assert torch.equal(*(model(**inputs).logits for model in models))
    assert (tmp_path / "model.safetensors").stat().st_size < 82e6


@pytest.mark.slow(20)
def test_flan_t5(tmp_path):
    models = convert_and_reload(lowbit_llm.AutoModelForSeq2SeqLM, "google/flan-t5-small", tmp_path)
    tokenizer = lowbit_llm.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    outputs = [model.generate(**inputs, max_new_tokens=10) for model in models]
    assert torch.equal(*outputs) and "Das Haus ist" in tokenizer.decode(outputs[0][0])


@pytest.mark.slow(20)
def test_whisper(tmp_path):
    name = "openai/whisper-tiny"
    models = convert_and_reload(lowbit_llm.AutoModelForSpeechSeq2Seq, name, tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    command = ["espeak-ng", "-s", "130", "--stdout", "Good morning. How are you today?"]
    if shutil.which(command[0]) is None:
        pytest.skip("needs espeak-ng to speak a sentence")
    samples = torch.frombuffer(bytearray(subprocess.check_output(command)[44:]), dtype=torch.int16)
    audio = torch.nn.functional.interpolate(
        samples[None, None] / 32768, scale_factor=16000 / 22050, mode="linear"
    )
    features = processor(audio.flatten().numpy(), sampling_rate=16000, return_tensors="pt")
    outputs = [model.generate(**features, language="en", max_new_tokens=12) for model in models]
    assert torch.equal(*outputs) and "how are you today" in processor.decode(outputs[0][0]).lower()
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    for model in models:
        listen = transformers.pipeline("automatic-speech-recognition", model, device="cpu", **parts)
        heard = listen(audio.flatten().numpy(), generate_kwargs={"language": "en", "num_beams": 1})
        assert "how are you today" in heard["text"].lower()


@pytest.mark.slow(10)
def test_minilm(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    models = convert_and_reload(lowbit_llm.AutoModel, name, tmp_path)
    texts = [
        "A cat sleeps on the sofa.",
        "A kitten naps on the couch.",
        "Interest rates rose again.",
    ]
    inputs = lowbit_llm.AutoTokenizer.from_pretrained(tmp_path)(
        texts, padding=True, return_tensors="pt"
    )
    ours, reloaded, original = (
        torch.nn.functional.normalize(
            (model(**inputs)[0] * inputs.attention_mask[..., None]).sum(1)
        )
        for model in (*models, transformers.AutoModel.from_pretrained(name))
    )
    assert torch.equal(ours, reloaded) and (ours * original).sum(1).min() > 0.98
    assert ours[0] @ ours[1] > 0.5 > 0.2 > ours[0] @ ours[2]
