"""Stands in for a model's forward pass. The next token depends on all the tokens before it, and on nothing else.

An answer is an endless run of words, so set `max_tokens`. If the prompt holds <say>TEXT</say>, it is TEXT and then a
stop, which makes tool calls, reasoning and awkward characters to order. It needs a byte-level tokenizer and ChatML, as
SmolLM2 has.
"""

import os
import time
import zlib
from array import array
from itertools import accumulate

from tokenizers import Tokenizer

STEP = float(os.environ.get("STEP_MS", "20")) / 1e3
TOKEN = float(os.environ.get("TOKEN_MS", "0.1")) / 1e3
WORDS = """the of and to in is that for it as with was on be by at this have from or one had not but what all were
when we there can an your which their said if do will each about how up out them then she many some so
these would other into has more her two like him see time could"""


class StandIn:
    def __init__(self, folder):
        self.tokenizer = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
        self.words = [self.tokenizer.token_to_id("Ġ" + word) for word in WORDS.split()]
        self.stop = self.tokenizer.token_to_id("<|im_end|>")

    def next(self, tokens):
        text = "".join(map(self.tokenizer.id_to_token, tokens))
        before, found, after = text.rpartition("</say>")
        if not found:
            return self.words[zlib.crc32(array("I", tokens)) % len(self.words)]
        script = self.tokenizer.encode(self.tokenizer.decoder.decode([before.rpartition("<say>")[2]]))
        said = len(after.rpartition("<|im_start|>assistantĊ")[2])
        for token, end in zip(script.tokens, accumulate(map(len, script.tokens)), strict=False):
            if end > said:
                rest = token[said - end :]
                return self.tokenizer.token_to_id(rest) or self.tokenizer.token_to_id(rest[0])
        return self.stop

    @staticmethod
    def take_time(tokens):
        time.sleep(STEP + TOKEN * tokens)
