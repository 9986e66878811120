"""Documents of made-up words, and a tokenizer for them, in the forms that TorchTitan reads."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers

# The size of the debug models' vocabulary, so that every shard of it is used.
_VOCABULARY = 2048
_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def write(folder):
    """Returns the arguments for them of TorchTitan 0.3's trainer."""
    words = [f"w{number}" for number in range(_VOCABULARY - len(_SPECIAL))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*_SPECIAL.values(), *words])}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "documents"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(_SPECIAL))

    # A few words are frequent, which gives a model something to learn at once. A sequence packs several documents.
    generator = random.Random(0)
    generator.shuffle(words)
    weights = [1 / (rank + 1) ** 1.2 for rank in range(len(words))]
    texts = (" ".join(generator.choices(words, weights, k=generator.randint(5, 40))) for _ in range(1000))
    (folder / "documents/train.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return [f"--hf_assets_path={folder / 'tokenizer'}", f"--dataloader.dataset_path={folder / 'documents'}"]
