import pytest
import torch

from promptlab import PromptlabError
from promptlab.course import check_function, compute_relative_error


@pytest.mark.parametrize(
    ("result", "expected", "printed"),
    [
        (None, 1, "Not done yet."),
        ("a", "a", "Correct."),
        ("a", "b", "Not yet: in case 1 of 1, expected 'b', got 'a'."),
        ("1", "1.0", "Not yet: in case 1 of 1, expected '1.0', got '1'."),
        (torch.ones(2, requires_grad=True).bfloat16(), [1, 1.00001], "Correct."),
        (([1], [2, 3]), ([1], [2, 3]), "Correct."),
        (([1],), ([1], [2]), "Not yet: in case 1 of 1, expected 2 items, got 1."),
        (torch.ones(2), torch.ones(1, 2), "Not yet: in case 1 of 1, expected the shape [1, 2], got [2]."),
        (
            torch.tensor([1e-9, 0]),
            torch.tensor([2e-9, 0]),
            "Not yet: in case 1 of 1, expected 2e-09 at index [0], got 1e-09.",
        ),
        (float("nan"), 1, "Not yet: in case 1 of 1, expected 1, got nan."),
    ],
)
def test_check_function_compares_one_result(result, expected, printed, capsys):
    check_function(lambda: result, [((), expected)])
    assert capsys.readouterr().out == printed + "\n"


def test_check_function_names_the_first_case_that_fails(capsys):
    check_function(lambda x: x if x < 2 else None, [((1,), 1), ((2,), 2), ((3,), 3)])
    assert capsys.readouterr().out == "Not yet: in case 2 of 3, expected 2, got None.\n"


def test_relative_error_covers_every_tensor_and_refuses_other_shapes():
    expected = [torch.tensor([3.0]), torch.tensor([[4.0]])]
    assert compute_relative_error([torch.tensor([3.0]), torch.tensor([[5.0]])], expected) == pytest.approx(0.2)
    with pytest.raises(PromptlabError, match="shapes differ"):
        compute_relative_error(torch.ones(1, 2), torch.ones(2))
