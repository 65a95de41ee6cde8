"""Decode the output of emissions.py with a word model in lower case, and print `utt w1 w2 ...`.

python decode.py emissions.npz --decoder flashlight --model runs/novels --ref ref.txt
"""

import argparse
import itertools
import sys

import numpy as np

import rnnlm
from rnnlm.corpus.text import read_rows
from rnnlm.decoding.word_errors import edit_distance

BLANK, SPACE = "<pad>", "|"
LETTER_COST = 2.0


def unigram_logprobs(model):
    counts = model.vocabulary.counts
    return dict(zip(model.vocabulary.names, np.log(counts / counts.sum()).tolist(), strict=True))


def greedy(tokens, options):
    def decode(emissions):
        units = (tokens[number] for number, _ in itertools.groupby(emissions.argmax(axis=1)))
        return "".join(unit for unit in units if unit != BLANK).replace(SPACE, " ").split()

    return decode


def flashlight(tokens, options):
    """The search keeps to the model's vocabulary."""
    from flashlight.lib.text import decoder as fl

    from rnnlm.flashlight import FlashlightLM

    model, ids = (
        rnnlm.load(options.model, precision="auto", threads=options.threads),
        {token: number for number, token in enumerate(tokens)},
    )
    words, unigrams = model.vocabulary.names, unigram_logprobs(model)
    lexicon = fl.Trie(len(tokens), ids[SPACE])
    for number, word in enumerate(words):
        if set(word) <= ids.keys():
            # Until a word ends, the search goes by the likeliest word that starts with its letters.
            lexicon.insert([ids[letter] for letter in word + SPACE], number, unigrams[word])
    lexicon.smear(fl.SmearingMode.MAX)
    search = fl.LexiconDecoderOptions(
        beam_size=options.beam,
        beam_size_token=len(tokens),
        beam_threshold=25,
        lm_weight=options.lm_weight,
        word_score=options.word_score,
        unk_score=-np.inf,
        sil_score=0,
        log_add=True,
        criterion_type=fl.CriterionType.CTC,
    )
    lm = FlashlightLM(model.word_scorer(), words)

    def decode(emissions):
        decoder = fl.LexiconDecoder(
            search, lexicon, lm, ids[SPACE], ids[BLANK], model.vocabulary.unk, [], False
        )
        # A last frame that is surely a space lets the last word end.
        frames = np.vstack([emissions, np.where(np.array(tokens) == SPACE, 0, -100)], dtype=np.float32)
        best = decoder.decode(frames.ctypes.data, *frames.shape)[0]
        return [words[number] for number in best.words if number >= 0]

    return decode


def pyctcdecode(tokens, options):
    """The search may spell any word. One that the model lacks is <unk>, less a cost for each letter."""
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC
    from pyctcdecode.language_model import AbstractLanguageModel

    model = rnnlm.load(options.model, precision="auto", threads=options.threads)
    scorer = model.word_scorer(unk_penalty=0)
    unigrams = unigram_logprobs(model)
    # Until a word ends, the search goes by the likeliest word that starts with its letters.
    outlook = {
        word[: end + 1]: unigrams[word]
        for word in sorted(unigrams, key=unigrams.get)
        for end in range(len(word))
    }

    def spelling_cost(word):
        """Without this, running words together would be a cheap way out."""
        return 0.0 if word in unigrams else LETTER_COST * len(word)

    class LanguageModel(AbstractLanguageModel):
        order = 1000  # pyctcdecode merges hypotheses whose last order - 1 words are the same

        def get_start_state(self):
            return scorer.start()

        def score_partial_token(self, partial_token):
            unknown = unigrams["<unk>"] - spelling_cost(partial_token)
            return options.lm_weight * outlook.get(partial_token, unknown)

        def score(self, history, word, is_last_word=False):
            logprob, history = scorer.score(history, word) if word else (0.0, history)
            if is_last_word:
                logprob += scorer.score(history, "</s>")[0]
            return options.lm_weight * (logprob - spelling_cost(word)) + options.word_score * bool(
                word
            ), history

    decoder = BeamSearchDecoderCTC(Alphabet.build_alphabet(tokens), LanguageModel())
    return lambda emissions: decoder.decode(emissions, options.beam, -25, -10).split()


def main():
    decoders = {decoder.__name__: decoder for decoder in (greedy, flashlight, pyctcdecode)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("emissions")
    parser.add_argument("--decoder", choices=decoders, default="flashlight")
    parser.add_argument("--model", help="a model file, or a run directory")
    parser.add_argument("--lm-weight", type=float, default=0.8)
    parser.add_argument("--word-score", type=float, default=1.0, help="added for each word")
    parser.add_argument("--beam", type=int, default=30)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--ref", help="decode the utterances of this file, and report the word error rate")
    options = parser.parse_args()
    if options.decoder != "greedy" and not options.model:
        parser.error("this decoder needs --model")

    emissions = dict(np.load(options.emissions))
    decode = decoders[options.decoder]([token.lower() for token in emissions.pop("tokens")], options)
    references = {name: words for _, (name, *words) in read_rows(options.ref)} if options.ref else {}
    errors = 0
    for name in references or emissions:
        words = decode(emissions[name])
        print(name, *words, flush=True)
        errors += edit_distance([word.lower() for word in references.get(name, [])], words)
    if total := sum(map(len, references.values())):
        print(f"{errors} errors in {total} words: {errors / total:.2%}", file=sys.stderr)


if __name__ == "__main__":
    main()
