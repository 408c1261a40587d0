"""Rhyme and metre."""

import pytest

import train_sonnet
from data.download import SAMPLE
from data.formats import read_poems
from extras.rhymes import last_word, rhyme_of, syllables, words_of
from extras.sonnet_form import Draft, Form, learn
from model import GPT
from training.device import Device
from training.verse import score

POEMS = read_poems(SAMPLE / "sonnets.txt")


def test_words_rhyme_by_sound():
    groups = "day they weigh, light write height, pain reign lane, move prove, love above, "
    groups += "now thou, know go, own stone, eyes lies wise, treasure measure, making taking"
    keys = [{rhyme_of(word) for word in group.split()} for group in groups.split(",")]
    assert all(len(key) == 1 for key in keys) and len(set.union(*keys)) == len(keys)


def test_syllables():
    words = {1: "the time loved o'er eyes youth", 2: "little roses wasted being", 3: "memory"}
    assert all(syllables(word) == n for n, text in words.items() for word in text.split())


def test_even_random_weights_keep_the_form(tiny):
    args = train_sonnet.parse_args(["--samples", "2", "--device", "cpu"])
    task = learn(POEMS, train_sonnet.SONNET)
    opening = ["I walk alone beneath the fading light,", "And count the stones along the way,"]
    device = Device(args)
    (poem,) = train_sonnet.complete(GPT.from_pretrained(tiny), device, args, task, [opening])
    ends = [last_word(line) for line in poem]
    assert poem[:2] == opening and len(set(ends)) == 14
    assert len({(letter, rhyme_of(word)) for letter, word in zip(task["scheme"], ends)}) == 7
    assert all(9 <= sum(map(syllables, words_of(line))) <= 11 for line in poem[2:])


def test_a_draft_gains_nothing_from_words_that_the_poem_has_used_up(enc):
    form = Form(enc, learn([["sweet love", "sweet rose"]], "AB"), "AB")

    def pick(poem):
        lines = ["sweet", "rose"]
        return form.best([Draft(poem, None, [], line, True, logps=[0.0]) for line in lines])

    assert [pick([" ".join(["sweet,"] * n)]) for n in range(3)] == ["sweet", "sweet", "rose"]


def test_scores_of_a_perfect_and_of_a_copied_poem():
    perfect = score(POEMS[:1], POEMS[:1], POEMS[1:])
    assert (perfect["dev_chrf"], perfect["length_ratio"], perfect["copied_lines"]) == (100, 1, 0)
    copied = score([POEMS[0][:3] + POEMS[1][3:]], POEMS[:1], POEMS[1:2])
    assert copied["copied_lines"] == 1
    assert copied["dev_chrf"] == pytest.approx(copied["baseline_chrf"])
