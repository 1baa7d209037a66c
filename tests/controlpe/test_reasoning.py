import pandas as pd

from promptlab.controlpe import score_solutions


def test_an_answer_is_correct_only_if_its_final_number_is_the_solution():
    texts = ["So 3 + 9 = 12.", "12 - 1 = 11", "The answer is 12 for all 3.", "I cannot tell."]
    scores = score_solutions(pd.DataFrame({"answer": texts, "solution": 12.0}))
    assert scores["correct"].tolist() == [True, False, True, False]
    assert scores["no_number"].tolist() == [False, False, False, True]
