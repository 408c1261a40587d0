"""Decoding in a fixed form: lines of ten syllables that follow a rhyme scheme.

Forcing a rhyme onto whatever line the model has begun gives nonsense. So each line is drawn many
times, with its last word forced, and we favour the draft in which that word was least of a surprise
(the weights of sequential Monte Carlo; Lew et al. 2023, arXiv:2306.03081).
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tiktoken
import torch
from torch import Tensor

from extras.rhymes import end_words, is_feminine, last_word, rhyme_of, syllables, words_of

SYLLABLES = 10
REPEAT = 0.7  # taken off a token's logit, times log(1 + its count in the poem)
ECHO = 2.0  # and off one that would repeat a pair of tokens
FLUENCY = 4.0  # weight of a draft's mean log-probability, beside that of its forced ending
STYLE = 0.3  # weight of the poet's usual letter sequences that a draft adds to the poem


def ngrams(text: str) -> set[str]:
    """Sequences of two to six characters, spaces aside, as chrF counts them. Repeats are numbered
    ("thy", "thy 1", "thy 2"), since a second "thy" is usual in a sonnet and a ninth is not."""
    text = "".join(text.split())
    counts = Counter(text[i : i + n] for n in range(2, 7) for i in range(len(text) - n + 1))
    return {f"{gram} {k}" if k else gram for gram, count in counts.items() for k in range(count)}


def learn(poems: Sequence[Sequence[str]], scheme: str) -> dict[str, Any]:
    """What the form needs from the training poems. It is kept in the checkpoint."""
    counts = Counter(gram for poem in poems for gram in ngrams("".join(poem)))
    usual = {gram: n / len(poems) for gram, n in sorted(counts.items()) if n > len(poems) / 30}
    return {"scheme": scheme, "words": end_words(poems, scheme), "usual": usual}


@dataclass
class Draft:
    poem: list[str]
    endings: Tensor  # the tokens that may be this line's last word
    ids: list[int]  # of the poem and the draft so far
    text: str = ""
    ended: bool = False  # the last word is there, and only punctuation is to come
    forced: float = 0.0  # log-probability of the steps that the form forced
    logps: list[float] = field(default_factory=list)  # of each token drawn
    offered: Any = None  # log-probabilities of the next token

    def room(self) -> int:
        return SYLLABLES - sum(map(syllables, words_of(self.text)))


class Form:
    def __init__(self, enc: tiktoken.Encoding, learned: dict[str, Any], scheme: str) -> None:
        self.scheme, self.usual = scheme, learned["usual"]
        self.texts = [enc.decode([i]) for i in range(enc.n_vocab)]
        self.ids = {text: i for i, text in enumerate(self.texts)}
        sizes = list(map(self.syllables_added, self.texts))
        self.sizes = torch.tensor(sizes)
        self.capitals = torch.tensor([bool(re.fullmatch("[A-Z][a-z]*", t)) for t in self.texts])
        self.known: dict[str, list[int]] = defaultdict(list)  # by rhyme: the poet's words
        self.spare: dict[str, list[int]] = defaultdict(list)  # and GPT-2's, for rare rhymes
        for text, i in self.ids.items():
            if re.fullmatch(" [a-z]{3,}", text) and (sizes[i] == 1 or is_feminine(text[1:])):
                self.spare[rhyme_of(text[1:])].append(i)
        for word in learned["words"]:
            if " " + word in self.ids:
                self.known[rhyme_of(word)].append(self.ids[" " + word])

    @staticmethod
    def syllables_added(token: str) -> int:
        if not re.fullmatch(r" ?[A-Za-z]+|[,;:?!'-]|'[a-z]+", token):
            return SYLLABLES + 1  # it has no place inside a line
        return syllables(token.strip().lower()) if re.search("(?i)[ aeiouy]", token) else 0

    def endings(self, poem: list[str]) -> Tensor:
        """The words that may end the next line: never one that ends a line already."""
        used = [last_word(line) for line in poem]
        partners = [w for w, letter in zip(used, self.scheme) if letter == self.scheme[len(poem)]]

        def unused(tokens: list[int]) -> list[int]:
            return [i for i in tokens if self.texts[i][1:] not in used]

        tokens = unused(self.known[rhyme_of(partners[0])]) if partners else []
        if partners and len(tokens) < 2:
            tokens += unused(self.spare[rhyme_of(partners[0])])
        if not tokens:  # a new rhyme: one that is strong, fresh, and has words to answer it
            taken = set(map(rhyme_of, used))
            fresh = [g for key, g in self.known.items() if key not in taken and key[:1] != "-"]
            tokens = [i for group in fresh if len(group) >= 4 for i in group]
            tokens = tokens or unused([i for group in self.spare.values() for i in group])
        return torch.tensor(tokens).unique()

    def drafts(self, poem: list[str], ids: list[int], n: int) -> list[Draft]:
        endings = self.endings(poem)
        return [Draft(poem, endings, list(ids)) for _ in range(n)]

    def allowed(self, draft: Draft) -> Tensor:
        """The tokens that keep the draft in form, as a mask."""
        if not draft.text:
            return self.capitals
        room, ok = draft.room(), torch.zeros_like(self.capitals)
        if not draft.ended:
            if room > 1:
                ok |= self.sizes < room
            fits = self.sizes[draft.endings] == max(room, 1)
            ok[draft.endings[fits] if room > 1 or fits.any() else draft.endings] = True
        else:  # a stanza is over, and closes its sentence, when no rhyme of it is still to come
            done, rest = self.scheme[: len(draft.poem) + 1], self.scheme[len(draft.poem) + 1 :]
            marks = ",.;:?!\n" if set(done) & set(rest) else ".;:?!" if rest else ".?!"
            ok[[self.ids[mark] for mark in (marks if draft.text[-1].isalpha() else "\n")]] = True
        return ok

    def steer(self, drafts: list[Draft], logits: Tensor) -> Tensor:
        """Rule out what would break the form, and note in each draft what that cost."""
        rows = logits.cpu()
        for draft, row in zip(drafts, rows):
            if not draft.ended:  # left alone, a small model says "my love" on every line
                seen, counts = torch.tensor(draft.ids).unique(return_counts=True)
                row[seen] -= REPEAT * counts.log1p()
                row[[b for a, b in zip(draft.ids, draft.ids[1:]) if a == draft.ids[-1]]] -= ECHO
            draft.offered = row.log_softmax(0)
            row.masked_fill_(~self.allowed(draft), -torch.inf)
            if draft.room() <= 1:
                draft.forced += (draft.offered.exp() * row.isfinite()).sum().log().item()
        return rows.to(logits.device)

    def extend(self, draft: Draft, token: int) -> bool:
        """Add a drawn token to its draft, and tell whether the line is over."""
        draft.ended |= bool(self.sizes[token] >= draft.room() and token in draft.endings)
        draft.text += self.texts[token]
        draft.ids.append(token)
        draft.logps.append(draft.offered[token].item())
        return self.texts[token] == "\n"

    def best(self, drafts: list[Draft]) -> str:
        there = ngrams(poem := "".join(drafts[0].poem))

        def score(draft: Draft) -> tuple[bool, float]:
            style = sum(self.usual.get(g, 0) for g in sorted(ngrams(poem + draft.text) - there))
            fluency = sum(draft.logps) / len(draft.logps)
            return draft.ended, draft.forced + FLUENCY * fluency + STYLE * style

        return max(drafts, key=score).text.strip()
