from collections import Counter

import pytest
import torch

from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.sampling import Sampler, top_candidates
from support.generation import answered, chat_on

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
DRAWS = 8000


def test_greedy_takes_the_lowest_id_among_ties():
    assert Sampler()(torch.tensor([1.0, 3.0, 3.0, -torch.inf])) == 1


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # top-p is of what top-k leaves
    ],
    ids=str,
)
def test_the_distribution(settings, weights):
    sampler = Sampler(**settings, seed=0)
    counts = Counter(sampler(LOGITS) for _ in range(DRAWS))
    for token, weight in enumerate(weights):
        assert counts[token] / DRAWS == pytest.approx(weight / sum(weights), abs=0.02 if weight else 0)


def test_a_seed_repeats_its_tokens():
    def tokens(seed):
        sampler = Sampler(1.0, seed=seed)
        return [sampler(LOGITS) for _ in range(50)]

    assert tokens(3) == tokens(3) != tokens(4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_no_number_is_an_error(bad):
    with pytest.raises(NonFiniteLogitsError, match="float16"):
        Sampler()(torch.tensor([1.0, bad, 2.0]))


def test_candidates_have_the_models_own_probabilities():
    assert top_candidates(LOGITS, 2) == [(1, pytest.approx(0.4)), (3, pytest.approx(0.3))]


@pytest.mark.parametrize("sample", ["host", "device"])
def test_a_prompt_that_is_run_again_gets_the_same_text(device, small, sample):
    chat = chat_on(device, small, sample=sample, sampler=Sampler(1.5))
    first, again = answered(chat), chat.ask("Hi", afresh=True)
    list(again)
    assert again.tokens == first.tokens
    with pytest.raises(ValueError, match="shorten it"):
        chat.ask("x" * 200, afresh=True)
    assert chat.ask("More").prompt.ids[: len(first.prompt.ids)] == first.prompt.ids
