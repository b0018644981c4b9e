"""Time `deduplicate` on 100,000 prompts drawn from a word-pair model of the built-in contents.

Their vocabulary is small, so many share their rarest words: a harder case than real prompts.
"""

import random
import time
from collections import defaultdict
from importlib.resources import files
from itertools import pairwise

from refusal_subspace.data import deduplicate, read


def main():
    following = defaultdict(list)
    for text in read(files("refusal_subspace.data") / "contents.csv").prompt:
        for word, successor in pairwise(["", *text.split(), ""]):
            following[word].append(successor)
    choose = random.Random(0).choice
    prompts = []
    for _ in range(100_000):
        words = [choose(following[""])]
        while word := choose(following[words[-1]]):
            words.append(word)
        prompts.append(" ".join(words))
    start = time.process_time()
    _, dropped = deduplicate(prompts)
    print(f"Dropped {len(dropped):,} of 100,000 in {time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main()
