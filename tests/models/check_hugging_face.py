"""convert on real models. `make test-models` runs this; it downloads two models of 450 MB in all.

The file's name keeps it out of the ordinary test run. To measure perplexity on your own text, name
a UTF-8 file in TLO_TEXT.
"""

import copy
import os
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import torch_lookup_ops as tlo

GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at six every morning.",
    "A boat departs from the port early each day.",
    "She planted tomatoes and beans behind the house.",
    "Vegetables grow in her back garden.",
    "The central bank raised interest rates again on Thursday.",
    "Borrowing money has become more expensive this week.",
    "My laptop will not start since the last update.",
    "He scored twice in the second half of the match.",
]
LOADERS = {GPT2: transformers.AutoModelForCausalLM, MINILM: transformers.AutoModel}
transformers.logging.disable_progress_bar()


def load(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return LOADERS[name].from_pretrained(name).eval(), tokenizer


def megabytes(model):
    tensors = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}
    return sum(tensor.nbytes for tensor in tensors.values()) / 1e6


@pytest.mark.parametrize("name", LOADERS)
def test_same_outputs_and_gradients(name):
    original, tokenizer = load(name)
    model = tlo.convert(copy.deepcopy(original))
    assert all(outcome.converted for outcome in tlo.conversion_report(model))
    assert isinstance(model.get_input_embeddings(), tlo.nn.Embedding)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    results = [each(**batch)[0] for each in (model, original)]
    assert_close(*results, rtol=0, atol=0)
    for result in results:
        result.square().mean().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, original)))


@pytest.mark.parametrize("name", LOADERS)
def test_resizing_and_saving(name, tmp_path):
    model, tokenizer = load(name)
    tlo.convert(model).resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    assert isinstance(model.get_input_embeddings(), tlo.nn.Embedding)
    if name == GPT2:
        assert model.lm_head.weight is model.get_input_embeddings().weight
    ids = torch.tensor([[5, len(tokenizer) + 2]])
    model.save_pretrained(tmp_path)
    assert_close(LOADERS[name].from_pretrained(tmp_path)(ids)[0], model(ids)[0], rtol=0, atol=0)


def generated(model, tokenizer):
    prompt = tokenizer(SENTENCES[0], return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=12, do_sample=False).tolist()


def test_generate():
    model, tokenizer = load(GPT2)
    expected = generated(model, tokenizer)
    assert generated(tlo.convert(model), tokenizer) == expected


@pytest.mark.parametrize("name", LOADERS)
def test_saving_a_quantized_model(name, tmp_path):
    model, tokenizer = load(name)
    tlo.convert(model, bits=4).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    twin = tlo.convert(LOADERS[name].from_config(config), bits=4).eval()
    twin.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    ids = torch.tensor([[5, 700]])
    assert_close(twin(ids)[0], model(ids)[0], rtol=0, atol=0)
    if name == GPT2:
        assert generated(twin, tokenizer) == generated(model, tokenizer)


def test_three_modules_that_share_a_quantized_table(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    floats, twin = (transformers.T5ForConditionalGeneration(config).eval() for _ in range(2))
    model = tlo.convert(copy.deepcopy(floats), bits=8)
    model.save_pretrained(tmp_path)
    safetensors.torch.load_model(tlo.convert(twin, bits=8), tmp_path / "model.safetensors")
    ids = torch.tensor([[5, 49, 0]])
    results = [each(ids, decoder_input_ids=ids).logits for each in (twin, model, floats)]
    assert_close(*results[:2], rtol=0, atol=0)
    assert (results[1] - results[2]).norm() < 0.02 * results[2].norm()


def test_a_quantized_model_in_onnx_runtime(tmp_path):
    model, tokenizer = load(MINILM)
    tlo.convert(model, bits=4)
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (), path, kwargs=batch, external_data=False, verbose=False)
    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    result = onnxruntime.InferenceSession(path).run(None, feed)[0]
    assert_close(torch.from_numpy(result), model(**batch)[0], rtol=0, atol=1e-4)
    assert path.stat().st_size / 1e6 < 1.05 * megabytes(model)


@torch.no_grad()
def perplexity(model, tokenizer):
    path = os.environ.get("TLO_TEXT")
    text = Path(path).read_text(encoding="utf-8-sig")[:16_000] if path else " ".join(SENTENCES)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    windows = [window for window in ids.split(512, 1) if window.numel() > 1]
    scores = [tlo.log_softmax_take(model(w).logits[0, :-1], w[0, 1:]) for w in windows]
    return float(torch.cat(scores).mean().neg().exp())


@pytest.fixture(scope="module")
def float_perplexity():
    return perplexity(*load(GPT2))


@pytest.mark.parametrize("group_size", [None, 64])
@pytest.mark.parametrize("bits", [8, 4])
def test_perplexity(float_perplexity, bits, group_size):
    model, tokenizer = load(GPT2)
    size = megabytes(model)
    after = perplexity(tlo.convert(model, bits=bits, group_size=group_size), tokenizer)
    print(f"\n{GPT2}, {bits=}, {group_size=}: {size:.1f} -> {megabytes(model):.1f} MB")
    print(f"perplexity {float_perplexity:.2f} -> {after:.2f}")
    assert megabytes(model) < 0.7 * size and after < 1.1 * float_perplexity


@pytest.mark.parametrize("group_size", [None, 64])
def test_a_tied_head_needs_8_bits(float_perplexity, group_size):
    model, tokenizer = load(GPT2)
    tied = model.lm_head.weight
    tied.data = tlo.quantize(tied, 4, group_size).dequantize()
    after = perplexity(model, tokenizer)
    print(f"\n{GPT2}, with 4 bits in the tied table, {group_size=}: perplexity {after:.2f}")
    assert after > 1.1 * float_perplexity


@torch.no_grad()
@pytest.mark.parametrize("group_size", [None, 64])
@pytest.mark.parametrize(("bits", "least"), [(8, 0.9995), (4, 0.98)])
def test_sentence_similarity(bits, least, group_size):
    model, tokenizer = load(MINILM)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")

    def embed():
        pooled = (model(**batch)[0] * batch.attention_mask.unsqueeze(2)).sum(1)
        return torch.nn.functional.normalize(pooled)

    size, before = megabytes(model), embed()
    tlo.convert(model, bits=bits, group_size=group_size)
    after = embed()
    cosine = (before * after).sum(1).min()
    change = (before @ before.T - after @ after.T).abs().max()
    print(f"\n{MINILM}, {bits=}, {group_size=}: {size:.1f} -> {megabytes(model):.1f} MB")
    print(f"least cosine to the original {cosine:.5f}, largest change in a similarity {change:.4f}")
    assert megabytes(model) < 0.65 * size and cosine > least
