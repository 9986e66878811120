"""A tokenizer for the models with random weights, whose words are w0, w1 and so on."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def word_tokenizer(size, **special_tokens):
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens)
