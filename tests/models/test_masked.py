import pytest
import torch
import torch.nn.functional as F
import transformers

from promptlab.models.masked import MaskedLM
from promptlab.models.reranker import RerankerModel

pytestmark = pytest.mark.usefixtures("shape_mode")

INPUT_IDS = torch.tensor([[0, 5, 9, 200, 31, 7], [0, 9, 44, 1, 1, 1], [0, 8, 8, 8, 1, 1]])
ATTENTION_MASK = INPUT_IDS != 1
OUTPUT_INDEX = torch.tensor([5, 1, 2])
LABEL_IDS = torch.tensor([31, 60])

each_kind = pytest.mark.parametrize("kind", ["roberta", "bert", "xlm-roberta", "distilbert"])


@each_kind
def test_logits_and_gradients_equal_the_reference(tiny, kind):
    model = MaskedLM(tiny(kind), "cpu")
    assert model.is_optimized == (kind != "distilbert")
    reference = transformers.AutoModelForMaskedLM.from_pretrained(tiny(kind))
    model.set_trainable_tokens([*INPUT_IDS[ATTENTION_MASK].tolist(), *LABEL_IDS.tolist()])
    hidden_state = model(model.embed(INPUT_IDS), ATTENTION_MASK, OUTPUT_INDEX).hidden_state
    actual = hidden_state @ model.get_output_embeddings(LABEL_IDS).T + model.output_bias[LABEL_IDS]
    expected = reference(INPUT_IDS, attention_mask=ATTENTION_MASK.long()).logits[range(3), OUTPUT_INDEX][:, LABEL_IDS]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    for logits in (actual, expected):
        F.cross_entropy(logits, torch.tensor([0, 1, 1])).backward()
    trainable = {name: parameter for name, parameter in model.model.named_parameters() if parameter.requires_grad}
    assert len(trainable) == len(list(reference.parameters())) - 2  # all but the embedding table and the output bias
    for name, parameter in trainable.items():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3)
    table_gradient = reference.get_input_embeddings().weight.grad
    torch.testing.assert_close(model.embedding_deltas.grad[model.delta_indices], table_gradient, atol=1e-4, rtol=1e-3)


@each_kind
def test_the_states_without_the_lm_head_equal_the_base_models(tiny, kind):
    model = MaskedLM(tiny(kind), "cpu")
    reference = transformers.AutoModelForMaskedLM.from_pretrained(tiny(kind)).base_model
    segments = {} if kind == "distilbert" else {"token_type_ids": (INPUT_IDS > 8).long()}
    expected = reference(INPUT_IDS, attention_mask=ATTENTION_MASK.long(), output_hidden_states=True, **segments)
    actual = model(model.embed(INPUT_IDS), ATTENTION_MASK, OUTPUT_INDEX, apply_lm_head=False, **segments)
    torch.testing.assert_close(actual.hidden_state, expected[0][range(3), OUTPUT_INDEX], atol=1e-4, rtol=0)
    expected_middle = expected.hidden_states[1][ATTENTION_MASK]
    torch.testing.assert_close(actual.middle_states[ATTENTION_MASK], expected_middle, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_rerankers_scores_equal_the_reference_on_each_pair(tiny, tmp_path, questions, kind):
    torch.manual_seed(0)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(kind), num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(kind))
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids"]
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = list(zip(questions, questions[1:]))
    expected = [reference(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in pairs]
    assert RerankerModel(tmp_path, "cpu").score_pairs(pairs) == pytest.approx(expected, abs=1e-4)
