"""From a text to windows, and from logits back to the spans that were taught."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fedml_ops.serving.spans import SETS, Marks, Span, WindowedText, _likeliest, pieces, words_of

TEXTS = st.text(st.sampled_from("ab  .\r\n\ufeffé😀発"), max_size=150)


def by_byte():
    """It splits most words, and joins the two of `a.` in one token."""
    vocabulary = ["<s>", "</s>", "a.", *pre_tokenizers.ByteLevel.alphabet()]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, [("a", ".")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return tokenizer


def test_words_are_runs_of_letters_and_digits_or_single_signs():
    text = "\ufeffDr. Zoe\u0308 O'Neil,\r\n37°C 😀 発熱 BRCA1"
    words = [
        "Dr",
        ".",
        "Zoe\u0308",
        "O",
        "'",
        "Neil",
        ",",
        "37",
        "°",
        "C",
        "😀",
        "発",
        "熱",
        "BRCA1",
    ]
    assert [text[start:end] for start, end in words_of(text)] == words


@given(TEXTS, st.integers(8, 40))
def test_every_word_is_read_at_its_own_first_token_in_a_window_that_fits(text, length):
    tokenizer = by_byte()
    reading, whole = WindowedText.of(text, tokenizer, length), tokenizer.encode(text)
    assert all(len(w.ids) <= length and w.is_read.any() for w in reading.windows)
    read = np.concatenate([window.ids[window.is_read] for window in reading.windows])
    firsts = [whole.ids[whole.char_to_token(start)] for start, _ in words_of(text).tolist()]
    assert read[reading.rows].tolist() == firsts


@given(TEXTS.map(lambda text: text.replace("a.", "b.")), st.integers(8, 40), st.randoms())
def test_logits_that_follow_the_tags_give_the_spans_back(text, length, random):
    reading, spans, at = WindowedText.of(text, by_byte(), length), [], 0
    while (end := (at := at + random.randint(0, 2)) + random.randint(1, 3)) <= len(reading.words):
        spans.append(Span(reading.words[at, 0], reading.words[end - 1, 1], random.randint(0, 1)))
        at = end
    marks = Marks.of(reading.words, spans)
    types, begins, *_ = reading.tags(marks).T
    own = 40 * np.c_[np.eye(3)[types], 2 * begins - 1]
    assert reading.marks(np.pad(own, [(0, 0), (0, 4 * (SETS - 1))])) == marks


@pytest.mark.parametrize("seed", range(5))
def test_the_path_is_the_likeliest_of_all(seed):
    random = np.random.default_rng(seed)
    classes, begins = np.log(random.dirichlet([1] * 3, 5)), 2 * random.normal(size=5)
    is_sign, types = random.random(5) < 0.3, np.exp(classes[:, :2])
    inside = np.log(types * (types.sum(1) / types.max(1))[:, None]) + 0.75

    def likelihood(path):
        kinds = [2, *(kind for kind, _ in path)]
        if any(goes_on and kinds[at] != kind for at, (kind, goes_on) in enumerate(path)):
            return -np.inf
        total = 0
        for at, (kind, goes_on) in enumerate(path):
            if kind == 2:
                total += classes[at, 2]
                continue
            total += inside[at, kind] - np.logaddexp(0, (begins[at] - 0.5) * (1 if goes_on else -1))
            ends = (not goes_on) + (at == 4 or not path[at + 1][1])
            total -= 1.25 * (not goes_on) + 3 * ends * is_sign[at]
        return total

    found = [(2, False)] * 5
    for first, end, kind in _likeliest(classes, begins, is_sign):
        found[first:end] = [(kind, at > first) for at in range(first, end)]
    states = [(0, False), (0, True), (1, False), (1, True), (2, False)]
    assert tuple(found) == max(itertools.product(states, repeat=5), key=likelihood)


def test_a_name_is_found_by_its_other_mentions_but_a_plain_word_is_not():
    text = "Ann b Ann b Ann b"
    reading = WindowedText.of(text, by_byte(), 40)
    own = np.c_[[8, 8, 8, 8, -2, -2], np.zeros(6), np.full(6, 20)]
    found = reading.marks(np.pad(own, [(0, 0), (0, 3 * (SETS - 1))])).spans
    assert [text[a:b] for a, b, _ in found] == ["Ann", "b", "Ann", "b", "Ann"]


def test_pieces_hold_each_character_once():
    spans = [(0, 3, "x"), (1, 2, "y"), (2, 5, "z")]
    assert pieces("abcdefg", spans) == [("abc", "x"), ("de", "z"), ("fg", "")]
