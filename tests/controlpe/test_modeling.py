import json
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

from promptlab.controlpe import Dial, collate_examples, create_lora, fuse_loras, tokenize_pairs
from promptlab.controlpe.modeling import get_lora_weights
from promptlab.core import batching
from promptlab.training import checkpoints, trainer

INPUT_IDS = torch.tensor([[0, 5, 9, 200, 31]])
ATTENTION_MASK = torch.ones(1, 5, dtype=torch.bool)
PAIRS = pd.DataFrame(
    {
        "question": ["Why?", "Why not, then?", "Why?", "Name a colour."],
        "answer": ["So.", "Because it is a long story.", "So. And", ""],
        "finished": [True, True, False, True],
    }
)
PROMPTED_PAIRS = PAIRS.assign(prompt="Answer in one short sentence.", system=["", "Be kind.", "", ""])


def compute_pairs_loss(dial, name, pairs=PAIRS, with_teacher=False):
    batches = collate_examples(tokenize_pairs(dial.causal_lm, pairs, with_teacher), dial.causal_lm.device)
    return sum(map(dial.dials[name].compute_loss, batches))


def get_trainable_weights(dial, name):
    return [weight.requires_grad_() for weight in get_lora_weights(dial.dials[name].lora).values()]


@pytest.mark.parametrize("strength", [-1, 0.5, 2])
def test_update_is_strength_times_trained_update(dial, strength):
    for layer in dial.dials["a"].lora.values():
        identity = torch.eye(layer.lora_A.shape[1])
        torch.testing.assert_close(layer(identity, strength).T, strength * (12 / 4) * layer.lora_B @ layer.lora_A)


def test_forward_equals_base_model_with_updated_weights(make_dial):
    dial = make_dial()
    strengths = torch.tensor([[-1.0], [0.5]])
    logits = dial.dials["b"](INPUT_IDS.expand(2, -1), ATTENTION_MASK.expand(2, -1), strengths)
    for actual, strength in zip(logits, strengths):
        weights = {
            f"{path}.weight": dial.model.get_submodule(path).weight + strength * layer.lora_B @ layer.lora_A
            for path, layer in dial.dials["b"].lora.items()
        }
        expected = torch.func.functional_call(dial.model, weights, (INPUT_IDS,)).logits[0]
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_new_dial_is_the_base_model_and_trains_only_its_lora(dial):
    lora = create_lora(dial.causal_lm, 4, 8, None, 0)
    module = Dial(dial.causal_lm, lora)
    torch.testing.assert_close(module(INPUT_IDS, ATTENTION_MASK), dial.model(INPUT_IDS).logits)
    trainable = {parameter for parameter in module.parameters() if parameter.requires_grad}
    assert trainable == set(get_lora_weights(lora).values())


def test_fusion_adds_products_and_not_factors(dial):
    a = dial.dials["a"].lora
    b = dial.dials["b"].lora
    fused = fuse_loras([a, b], [0.6, -0.4])
    for path in a:
        expected = 0.6 * a[path].compute_delta_weight() - 0.4 * b[path].compute_delta_weight()
        torch.testing.assert_close(fused[path].compute_delta_weight(), expected)
    logits = dial.causal_lm(INPUT_IDS, ATTENTION_MASK, [a, b], torch.tensor([[0.6, -0.4]]))
    torch.testing.assert_close(Dial(dial.causal_lm, fused)(INPUT_IDS, ATTENTION_MASK), logits, atol=2e-4, rtol=1e-4)
    expected = dial.generate(["Why?"], {"a": 1}, max_new_tokens=8)
    assert dial.generate(["Why?"], {"a": 1, "b": 0}, max_new_tokens=8) == expected


@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_loss_and_gradients_equal_cross_entropy_of_each_example(make_dial, kind, max_tokens, shape_mode, monkeypatch):
    limits = batching.get_batch_limits(torch.device("cpu"))._replace(training_tokens=max_tokens)
    monkeypatch.setattr(batching, "get_batch_limits", lambda device: limits)
    dial = make_dial(kind)
    weights = get_trainable_weights(dial, "b")
    token_losses = []
    for prompt_ids, answer_ids, *_ in tokenize_pairs(dial.causal_lm, PAIRS):
        input_ids = torch.tensor([prompt_ids + answer_ids])
        logits = dial.dials["b"](input_ids, input_ids >= 0)[0, len(prompt_ids) - 1 : -1]
        token_losses.append(F.cross_entropy(logits, torch.tensor(answer_ids), reduction="none"))
    expected = torch.cat(token_losses).mean()
    loss = compute_pairs_loss(dial, "b")
    torch.testing.assert_close(loss, expected)
    gradients = torch.autograd.grad(loss, weights)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_kl_loss_and_gradients_equal_kl_div_of_each_example(make_dial, kind, max_tokens, shape_mode, monkeypatch):
    limits = batching.get_batch_limits(torch.device("cpu"))._replace(training_tokens=max_tokens)
    monkeypatch.setattr(batching, "get_batch_limits", lambda device: limits)
    dial = make_dial(kind)
    weights = get_trainable_weights(dial, "b")
    token_losses = []
    for pair, example in zip(PROMPTED_PAIRS.itertuples(), tokenize_pairs(dial.causal_lm, PROMPTED_PAIRS)):
        messages = [{"role": "system", "content": pair.system}] if pair.system else []
        messages.append({"role": "user", "content": f"{pair.question}\n\n{pair.prompt}"})
        teacher_ids = dial.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        teacher_logits = dial.model(torch.tensor([teacher_ids + example.answer_ids])).logits[
            0, len(teacher_ids) - 1 : -1
        ]
        input_ids = torch.tensor([example.prompt_ids + example.answer_ids])
        logits = dial.dials["b"](input_ids, input_ids >= 0)[0, len(example.prompt_ids) - 1 : -1]
        token_losses.append(F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none").sum(-1))
    expected = torch.cat(token_losses).mean()
    loss = compute_pairs_loss(dial, "b", PROMPTED_PAIRS, with_teacher=True)
    torch.testing.assert_close(loss, expected)
    gradients = torch.autograd.grad(loss, weights)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("kind", "max_copies"), [("llama", 0), ("gpt2", 1)])
def test_kl_loss_saves_at_most_one_copy_of_the_logits(make_dial, kind, max_copies):
    dial = make_dial(kind)
    get_trainable_weights(dial, "b")
    (batch,) = collate_examples(tokenize_pairs(dial.causal_lm, PROMPTED_PAIRS, True), dial.causal_lm.device)
    vocabulary_size = dial.model.config.vocab_size
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        dial.dials["b"].compute_loss(batch)
    activations = [tensor for tensor in saved if tensor.data_ptr() != dial.model.lm_head.weight.data_ptr()]
    logit_count = sum(tensor.numel() for tensor in activations if tensor.shape[-1:] == (vocabulary_size,))
    assert saved
    assert logit_count <= max_copies * batch["labels"].numel() * vocabulary_size


def test_kl_training_lowers_the_divergence_and_resumes_exactly(make_dial, tmp_path, monkeypatch, capsys):
    settings = {"loss": "kl", "epochs": 20, "learning_rate": 0.01}
    expected = make_dial().train("x", PROMPTED_PAIRS, **settings)
    assert expected.losses[-1] < expected.losses[0] / 2
    assert expected.losses != make_dial().train("x", PROMPTED_PAIRS, epochs=20, learning_rate=0.01).losses
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
        patch.setattr(trainer, "_check_finite", Mock(side_effect=[None] * 10 + [KeyboardInterrupt]))
        make_dial(cache=tmp_path).train("x", PROMPTED_PAIRS, **settings)
    resumed = make_dial(cache=tmp_path).train("x", PROMPTED_PAIRS, **settings)
    assert "Resuming" in capsys.readouterr().err
    assert (resumed.losses, resumed.cache_key) == (expected.losses, expected.cache_key)


@pytest.mark.parametrize("with_teacher", [False, True])
def test_loss_reads_no_tensor_value_with_static_shapes(make_dial, static_shapes, with_teacher):
    dial = make_dial()
    (batch,) = collate_examples(tokenize_pairs(dial.causal_lm, PROMPTED_PAIRS, with_teacher), dial.causal_lm.device)
    weights = get_trainable_weights(dial, "b")
    # A fake tensor has no values, so an operation that would synchronize with a GPU raises.
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        loss = dial.dials["b"].compute_loss({name: mode.from_tensor(tensor) for name, tensor in batch.items()})
        gradients = torch.autograd.grad(loss, weights)
    assert [gradient.shape for gradient in gradients] == [weight.shape for weight in weights]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_results_equal_reference_values_of_the_first_release(make_dial, kind, shape_mode):
    dial = make_dial(kind)
    samples = dial.generate(["Why?", "Why?", "Name a colour."], {"a": 0.5, "b": -0.3}, max_new_tokens=8, temperature=1)
    weights = get_trainable_weights(dial, "b")
    loss = compute_pairs_loss(dial, "b")
    trained = dial.train("x", PAIRS, rank=2, epochs=3, batch_size=3, learning_rate=0.01)
    actual = {
        "logits": dial.dials["b"](INPUT_IDS, ATTENTION_MASK, 0.6)[0, -1],
        "loss": loss,
        "gradients": torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)]),
        "training_losses": torch.tensor(trained.losses),
        "trained_weights": torch.cat([weight.flatten() for weight in get_lora_weights(trained.lora).values()]),
    }
    recorded = load_file(Path(__file__).parents[1] / "reference_values/controlpe.safetensors")
    torch.testing.assert_close(actual, {name: recorded[f"{kind}.{name}"] for name in actual}, atol=1e-4, rtol=1e-4)
    assert samples == json.loads(bytes(recorded[f"{kind}.samples"].tolist()))
