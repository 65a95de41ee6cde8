"""Run a CTC model over audio files, and save its log probabilities for decode.py.

    python emissions.py emissions.npz audio/*.flac

It needs transformers, torch and soundfile. An utterance is named after its file.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import AutoModelForCTC, AutoProcessor

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("out")
parser.add_argument("audio", nargs="+", type=Path)
parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a name on the hub, or a folder")
options = parser.parse_args()

processor, model = (
    AutoProcessor.from_pretrained(options.model),
    AutoModelForCTC.from_pretrained(options.model),
)
emissions = {}
for path in options.audio:
    samples, rate = soundfile.read(path)
    with torch.inference_mode():
        logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits[0]
    emissions[path.stem] = logits.log_softmax(-1).numpy()
np.savez(options.out, tokens=processor.tokenizer.convert_ids_to_tokens(range(logits.shape[1])), **emissions)
