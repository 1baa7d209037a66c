import pytest
import torch
import torch.nn.functional as F

from benchmarks.random_model import write_seq2seq_model
from promptlab.core.batching import IGNORE_INDEX, collate_sequences, pad_sequences
from promptlab.models.auto import load_text_model

pytestmark = pytest.mark.usefixtures("shape_mode")

PROMPTS = [[7, 8, 9, 10, 11, 12, 1], [20, 1], [7, 8, 30]]
INPUT_IDS, ATTENTION_MASK = collate_sequences(PROMPTS).values()


def compute_reference_score(reference, prompt, target):
    """`prompt` is [length, hidden]."""
    target_ids = torch.tensor([target])
    if reference.config.is_encoder_decoder:
        logits = reference(inputs_embeds=prompt[None], labels=target_ids).logits[0]
    else:
        inputs_embeds = torch.cat([prompt[None], reference.get_input_embeddings()(target_ids)], 1)
        logits = reference(inputs_embeds=inputs_embeds).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, target_ids[0], reduction="sum")


@pytest.mark.parametrize("targets", [[[5, 6, 1], [5, 1], [30]], [[5, 6, 1]], [[5], [6]], [[5] * 40], [[5] * 20, [6]]])
@pytest.mark.parametrize("kind", ["t5", "bart", "llama", "gpt2", "opt"])
def test_scores_and_gradients_of_a_padded_batch_equal_the_reference_on_each_pair(tiny, kind, targets):
    model = load_text_model(tiny(kind), "cpu")
    reference = model.auto_class.from_pretrained(tiny(kind))
    inputs_embeds = model.embed(INPUT_IDS).requires_grad_()
    prompts = [embeds[mask] for embeds, mask in zip(inputs_embeds, ATTENTION_MASK)]
    scores = [compute_reference_score(reference, prompt, target) for prompt in prompts for target in targets]
    expected = torch.stack(scores).view(len(PROMPTS), -1)
    target_ids = pad_sequences(targets, IGNORE_INDEX).expand(len(PROMPTS), -1, -1)
    for inputs in (INPUT_IDS, inputs_embeds):
        actual = model.score_targets(inputs, ATTENTION_MASK, target_ids).log_probs
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-6)
    gradients = [torch.autograd.grad(log_probs.mean(), inputs_embeds) for log_probs in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_is_greedy_marks_the_target_that_generate_produces(tiny):
    model = load_text_model(tiny("t5"), "cpu")
    first_id, second_id = model.model.generate(INPUT_IDS[:1], max_new_tokens=2)[0, 1:].tolist()
    target_ids = torch.tensor([[[first_id, second_id], [first_id, (second_id + 1) % 400], [first_id, IGNORE_INDEX]]])
    assert model.score_targets(INPUT_IDS[:1], ATTENTION_MASK[:1], target_ids).is_greedy.tolist() == [
        [True, False, True]
    ]


def test_inputs_embeds_are_scaled_for_a_model_that_scales_its_own(tmp_path):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "d_model": 32}
    reference = write_seq2seq_model(tmp_path, "pegasus", 400, scale_embedding=True, init_std=0.3, **shape).eval()
    model = load_text_model(tmp_path, "cpu")
    target_ids = torch.tensor([[5, 1]])
    actual = model.score_targets(model.embed(INPUT_IDS[:1]), ATTENTION_MASK[:1], target_ids[None]).log_probs
    torch.testing.assert_close(actual[0, 0], -2 * reference(INPUT_IDS[:1], labels=target_ids).loss)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("strengths", [[1.0, 1.0, 1.0], [1.0, 0.0, -0.5]])
def test_cross_entropy_and_its_adapter_gradients_equal_transformers_forward_pass(tiny, kind, strengths):
    model = load_text_model(tiny(kind), "cpu")
    torch.manual_seed(0)
    deltas = {path: (0.1 * torch.randn(shape)).requires_grad_() for path, shape in model.get_linear_shapes().items()}
    adapter = {path: lambda x, strength, delta=delta: strength * x @ delta.T for path, delta in deltas.items()}
    input_ids, attention_mask = collate_sequences(PROMPTS, length=9).values()
    labels = pad_sequences([[IGNORE_INDEX] * 4 + [11, 12, 1], [40, 41], [IGNORE_INDEX, 30, 1]], IGNORE_INDEX, 9)
    arguments = ([adapter], torch.tensor(strengths)[:, None])
    actual = model.compute_cross_entropy(input_ids, attention_mask, labels, *arguments)
    expected = F.cross_entropy(model(input_ids, attention_mask, *arguments).mT, labels, reduction="sum")
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, list(deltas.values())) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
