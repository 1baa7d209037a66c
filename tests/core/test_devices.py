import pytest
import torch

import promptlab as pl
from promptlab.core.devices import choose_autocast_dtype, choose_device, choose_dtype, seed_rng, uses_static_shapes

ACCELERATED = [("cuda", "float32"), ("cuda", "bfloat16"), ("cuda", "float16"), ("mps", "float32")]


@pytest.mark.parametrize(
    ("device", "capability", "model_type", "expected"),
    [
        ("cpu", 9, "llama", torch.float32),
        ("mps", 9, "llama", torch.float32),
        ("cuda", 8, "t5", torch.bfloat16),
        ("cuda", 7, "llama", torch.float16),
        ("cuda", 7, "t5", torch.float32),
        ("cuda", 7, "gemma3", torch.float32),
        ("cuda", 7, "gemma3_text", torch.float32),
        ("cuda", 7, "t5gemma", torch.float32),
    ],
)
def test_default_dtype(monkeypatch, device, capability, model_type, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    assert choose_dtype(torch.device(device), model_type=model_type) == expected


def test_an_explicit_device_or_dtype_is_used_or_refused():
    assert choose_dtype(choose_device("cpu"), dtype="bfloat16") == torch.bfloat16
    for invalid_device in ("gpu", "cuda:99"):
        with pytest.raises(pl.PromptlabError, match="cpu"):
            choose_device(invalid_device)


def test_a_gpu_with_too_old_a_driver_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert choose_device() == torch.device("cpu")
    with pytest.raises(pl.PromptlabError, match="no device 'cuda'"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False}, torch.float32),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, torch.bfloat16),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, torch.float32),
        ({}, torch.float32),
    ],
)
def test_a_cpu_trains_in_bfloat16_only_if_that_is_faster(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert choose_autocast_dtype(torch.device("cpu")) == expected
    assert choose_autocast_dtype(torch.device("cpu"), "float32") == torch.float32


def test_seeding_restores_the_callers_random_state():
    state = torch.get_rng_state()
    with seed_rng(3, torch.device("cpu")):
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), *ACCELERATED])
def test_train_predict_save_and_export_on_each_device(make_dial, questions, tmp_path, kind, device, dtype):
    if device not in ("cpu", choose_device().type):
        pytest.skip(f"no {device} device")
    dial = make_dial(kind, device=device, dtype=dtype, batch_size=3)
    pairs = [{"question": question, "answer": "Yes."} for question in questions]
    trained = dial.train("yes", pairs, epochs=8, learning_rate=0.01)
    assert trained.losses[-1] < trained.losses[0]
    assert {weight.device.type for layer in trained.lora.values() for weight in layer.parameters()} == {device}
    options = {"strengths": {"yes": 0.5, "b": 0.3}, "max_new_tokens": 20, "temperature": 0.5}
    answers = dial.generate(questions, **options)
    dial.save(tmp_path)
    dial.export(tmp_path / "merged", {"yes": 1}, merged=True)
    dial.load_adapter("again", dial.export(tmp_path / "adapter", {"yes": 1}))
    loaded = pl.ControlPE.load(tmp_path, device=device, dtype=dtype, batch_size=3)
    assert loaded.generate(questions, **options) == answers
    if dtype == "float32":
        assert pl.ControlPE.load(tmp_path, device="cpu").generate(questions, **options) == answers


@pytest.mark.parametrize(
    ("device", "setting", "expected"),
    [("cuda", None, True), ("cuda", "1", True), ("cuda", "0", False), ("cpu", None, False), ("mps", "1", False)],
)
def test_static_shapes_are_the_default_on_cuda_only(monkeypatch, device, setting, expected):
    monkeypatch.delenv("PROMPTLAB_CUDA_GRAPHS", raising=False)
    if setting:
        monkeypatch.setenv("PROMPTLAB_CUDA_GRAPHS", setting)
    assert uses_static_shapes(torch.device(device)) is expected
